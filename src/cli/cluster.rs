//! Detects a launch by `mpirun` or `srun`, and initializes the process group.

use crate::{Result, distributed::ProcessGroup};

/// The value of the first environment variable in `names` that contains an integer.
fn read_launcher_variable(names: &[&str]) -> Option<usize> {
    names.iter().find_map(|name| std::env::var(name).ok()?.parse().ok())
}

/// Runs `job` on each rank. A rank that fails exits without finalizing MPI, which makes the
/// launcher terminate all ranks.
pub fn run_on_ranks(job: impl FnOnce(ProcessGroup) -> Result<u8>) -> Result<u8> {
    match read_launcher_variable(&["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]) {
        Some(count @ 2..) => run_with_mpi(count, job),
        _ => job(ProcessGroup::default()),
    }
}

#[cfg(not(feature = "mpi"))]
fn run_with_mpi(count: usize, _: impl FnOnce(ProcessGroup) -> Result<u8>) -> Result<u8> {
    Err(crate::Error::Config(format!(
        "kronrl was started as one of {count} ranks, but this build has no MPI\n  build it with `cargo build --release --features mpi`"
    )))
}

#[cfg(feature = "mpi")]
use with_mpi::run_with_mpi;

#[cfg(feature = "mpi")]
mod with_mpi {
    use std::{
        mem::ManuallyDrop,
        sync::{Arc, Mutex},
    };

    use mpi::{
        Threading,
        collective::SystemOperation,
        datatype::PartitionMut,
        topology::SimpleCommunicator,
        traits::{Communicator as _, CommunicatorCollectives},
    };

    use crate::{
        Error, Result,
        distributed::{Communicator, ProcessGroup},
        error::require,
    };

    /// `MPI_COMM_WORLD`. The lock serializes calls, as `Threading::Serialized` requires.
    struct MpiCommunicator {
        lock: Mutex<()>,
        rank: usize,
        world_size: usize,
    }

    pub fn run_with_mpi(count: usize, job: impl FnOnce(ProcessGroup) -> Result<u8>) -> Result<u8> {
        let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
            .ok_or(Error::Device("MPI is already in use".into()))?;
        // Finalization blocks until every rank reaches it, so it is skipped after an error.
        let universe = ManuallyDrop::new(universe);
        let (rank, world_size) =
            (universe.world().rank() as usize, universe.world().size() as usize);
        require!(threading >= Threading::Serialized, "this MPI library does not support threads");
        require!(
            world_size == count,
            "{count} ranks were started, but MPI reports {world_size}\n  under srun, try --mpi=pmix"
        );
        let exit_code = job(ProcessGroup::new(Arc::new(MpiCommunicator {
            lock: Mutex::new(()),
            rank,
            world_size,
        })))?;
        drop(ManuallyDrop::into_inner(universe));
        Ok(exit_code)
    }

    impl Communicator for MpiCommunicator {
        fn rank(&self) -> (usize, usize) {
            (self.rank, self.world_size)
        }

        fn local_rank(&self) -> usize {
            super::read_launcher_variable(&[
                "OMPI_COMM_WORLD_LOCAL_RANK",
                "MPI_LOCALRANKID",
                "SLURM_LOCALID",
            ])
            .unwrap_or(0)
        }

        fn gather(&self, local: &[u8]) -> Vec<Vec<u8>> {
            let (_guard, world) = (self.lock.lock(), SimpleCommunicator::world());
            let mut counts = vec![0; self.world_size];
            world.all_gather_into(&(local.len() as i32), &mut counts[..]);
            let offsets: Vec<i32> = counts
                .iter()
                .scan(0, |end, count| Some(std::mem::replace(end, *end + count)))
                .collect();
            let mut gathered = vec![0_u8; counts.iter().sum::<i32>() as usize];
            world.all_gather_varcount_into(
                local,
                &mut PartitionMut::new(&mut gathered[..], &counts[..], &offsets[..]),
            );
            offsets
                .iter()
                .zip(counts)
                .map(|(&start, count)| gathered[start as usize..][..count as usize].into())
                .collect()
        }

        fn sum(&self, values: &mut [f32]) {
            let (_guard, local) = (self.lock.lock(), values.to_vec());
            SimpleCommunicator::world().all_reduce_into(&local[..], values, SystemOperation::sum());
        }
    }
}
