//! Data-parallel training: reductions over a process's shards, and then over its ranks.
//!
//! Each rank owns whole shards, holds the whole policy, and takes the same step. Sums run in shard
//! order, so they do not depend on which thread finished first. Rank 0 is driven like any trainer,
//! and broadcasts what the others are to do next.

use std::sync::Arc;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Error, Result,
    ops::{self, Element, Matrix, View},
};

/// The collective operations that connect some processes. All of them call each in the same order.
pub trait Communicator: Send + Sync {
    /// This process's rank, and the number of ranks.
    fn rank(&self) -> (usize, usize);
    /// Its rank among those on the same machine.
    fn local_rank(&self) -> usize;
    /// Every rank's bytes, in the order of the ranks.
    fn gather(&self, own: &[u8]) -> Vec<Vec<u8>>;
    /// Replaces the values by their sums over the ranks, which must be the same on each.
    fn sum(&self, values: &mut [f32]);
}

/// The processes that train together. The default is this one alone.
#[derive(Clone, Default)]
pub struct ProcessGroup(Option<Arc<dyn Communicator>>);

/// What rank 0 tells the others to do.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum RankCommand {
    /// Update, in a run of this many steps.
    Update(u64),
    Save,
    Stop,
}

impl ProcessGroup {
    /// The processes that `communicator` connects.
    pub fn new(communicator: Arc<dyn Communicator>) -> Self {
        Self((communicator.rank().1 > 1).then_some(communicator))
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |communicator| communicator.rank().0)
    }

    /// The number of processes.
    pub fn world_size(&self) -> usize {
        self.0.as_ref().map_or(1, |communicator| communicator.rank().1)
    }

    pub(crate) fn local_rank(&self) -> Option<usize> {
        self.0.as_ref().map(|communicator| communicator.local_rank())
    }

    /// This rank's part of a list that has an item for each shard.
    pub(crate) fn select_local_shards<T>(&self, all: Vec<T>) -> Vec<T> {
        let [start, end] =
            [self.rank(), self.rank() + 1].map(|rank| all.len() * rank / self.world_size());
        all.into_iter().take(end).skip(start).collect()
    }

    /// Every rank's items, in the order of the ranks.
    pub(crate) fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        own: Vec<T>,
    ) -> Result<Vec<T>> {
        let Some(communicator) = &self.0 else { return Ok(own) };
        let messages =
            communicator.gather(&postcard::to_vec(&own).expect("messages are plain data"));
        let mut all = Vec::new();
        for (rank, message) in messages.iter().enumerate() {
            let items: Vec<T> = postcard::from_bytes(message).map_err(|cause| {
                Error::Device(format!("cannot decode the message of rank {rank}: {cause}\n  all ranks must run the same build"))
            })?;
            all.extend(items);
        }
        Ok(all)
    }

    /// Calls `visit` with its index and a matrix for each shard of every rank, in order. `own` has
    /// those of this rank, all of one shape. In a single process nothing leaves the device.
    pub(crate) fn visit_all_shards<'a, T: Element>(
        &self,
        own: impl Iterator<Item = &'a Matrix<T>>,
        mut visit: impl FnMut(usize, View<T>) -> Result<()>,
    ) -> Result<()> {
        let mut own = own.peekable();
        let Some(first) = own.peek().filter(|_| self.0.is_some()) else {
            return own.enumerate().try_for_each(|(index, matrix)| visit(index, matrix.view()));
        };
        let mut received = first.zeros_like()?;
        let own = own.map(|matrix| Ok(bytemuck::cast_slice(&matrix.to_vec()?).to_vec()));
        for (index, bytes) in
            self.all_gather::<Vec<u8>>(own.collect::<Result<_>>()?)?.iter().enumerate()
        {
            received.view_mut().into_bytes().upload(bytes)?;
            visit(index, received.view())?;
        }
        Ok(())
    }

    /// Sums a list of matrices from each shard, over the shards and the ranks, into the first shard's.
    pub(crate) fn reduce_sum<'a>(
        &self,
        mut shards: impl Iterator<Item = Vec<&'a mut Matrix>>,
    ) -> Result<()> {
        let mut sums = shards.next().unwrap_or_default();
        for partial_sums in shards {
            for (sum, partial_sum) in sums.iter_mut().zip(partial_sums) {
                ops::axpby(sum.view_mut(), 1.0, partial_sum.view(), 1.0)?;
            }
        }
        self.all_reduce_sum(sums)
    }

    /// Replaces each matrix by its sum over the ranks, in one exchange.
    pub(crate) fn all_reduce_sum(&self, matrices: Vec<&mut Matrix>) -> Result<()> {
        let Some(communicator) = &self.0 else { return Ok(()) };
        let mut values =
            matrices.iter().map(|matrix| matrix.to_vec()).collect::<Result<Vec<_>>>()?.concat();
        if !values.is_empty() {
            communicator.sum(&mut values);
        }
        let mut remaining = &values[..];
        matrices.into_iter().try_for_each(|matrix| {
            let (rows, cols) = matrix.shape();
            matrix.view_mut().upload(
                remaining.split_off(..rows * cols).expect("the values came from these matrices"),
            )
        })
    }

    /// On rank 0, makes the others take part in what comes next.
    pub(crate) fn broadcast_command(&self, command: RankCommand) -> Result<()> {
        if self.0.is_some() && self.rank() == 0 {
            self.all_gather(vec![command])?;
        }
        Ok(())
    }

    pub(crate) fn receive_command(&self) -> Result<RankCommand> {
        Ok(self.all_gather(Vec::new())?.pop().unwrap_or(RankCommand::Stop))
    }
}
