//! The executor of `cpu-libtorch`: kernels in their Rust instantiation, and products in LibTorch.

use std::collections::BinaryHeap;

use tch::{Kind, Tensor};

use super::{
    Command, ConvolutionPass, Executor, Operand, Recording,
    command::{Convolution, Product},
    schedule::Node,
};
use crate::{
    Result,
    ops::{Backend, ConvGeometry, Write},
};

/// Shards are the parallelism. Threads inside LibTorch would also change the order of sums.
///
/// The setting is process-wide, so it is left alone unless LibTorch does the CPU's work.
pub(super) fn limit_libtorch_threads(backend: Backend) {
    thread_local!(static ONCE: () = tch::set_num_threads(1));
    if backend == Backend::CpuLibTorch {
        ONCE.with(|()| ());
    }
}

#[derive(Default)]
pub(super) struct HostExecutor {
    /// Each graph's nodes, in the order of a replay.
    graphs: Vec<Vec<Node>>,
}

impl Executor for HostExecutor {
    fn compile(&mut self, _: &[Command], _: &[Node]) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, recording: &Recording, nodes: &[Node]) -> Result<()> {
        run_nodes(recording, nodes)
    }

    /// A replay always takes the latest node that is ready. That order is the furthest from the
    /// recorded one, so a missing dependency changes the result.
    fn capture(&mut self, _: &[Command], nodes: &[Node]) -> Result<usize> {
        let mut waiting_counts: Vec<usize> =
            nodes.iter().map(|node| node.dependencies.len()).collect();
        let mut ready: BinaryHeap<usize> =
            (0..nodes.len()).filter(|&node| waiting_counts[node] == 0).collect();
        let mut order = Vec::new();
        while let Some(next) = ready.pop() {
            order.push(nodes[next].clone());
            for later in
                (next..nodes.len()).filter(|&later| nodes[later].dependencies.contains(&next))
            {
                waiting_counts[later] -= 1;
                ready.extend((waiting_counts[later] == 0).then_some(later));
            }
        }
        self.graphs.push(order);
        Ok(self.graphs.len() - 1)
    }

    fn replay(&mut self, graph: usize, recording: &Recording) -> Result<()> {
        run_nodes(recording, &self.graphs[graph])
    }

    fn copy(&mut self, to: usize, from: usize, size: usize) -> Result<()> {
        // SAFETY: the queue passes disjoint ranges inside allocations on the host.
        unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, size) };
        Ok(())
    }

    fn upload(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        self.copy(address, bytes.as_ptr().expose_provenance(), bytes.len())
    }

    fn download(&mut self, address: usize, out: &mut [u8]) -> Result<()> {
        self.copy(out.as_mut_ptr().expose_provenance(), address, out.len())
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }
}

pub(super) fn run_nodes(recording: &Recording, nodes: &[Node]) -> Result<()> {
    for index in nodes.iter().flat_map(|node| node.commands.clone()) {
        match &recording.commands[index] {
            Command::Kernel { .. } => {
                recording.host_functions[index].as_ref().expect("each kernel has one")()
            }
            Command::Product(product) => multiply(product, &recording.scalars)?,
            Command::Convolution(convolution) => convolve(convolution)?,
        }
    }
    Ok(())
}

/// The operand's values as `f32`.
fn read_operand(operand: Operand) -> Result<Tensor> {
    Ok(operand.to_tensor(Backend::CpuLibTorch)?.f_to_kind(Kind::Float)?)
}

fn write_operand(operand: Operand, values: &Tensor, write: Write) -> Result<()> {
    let mut out = operand.to_tensor(Backend::CpuLibTorch)?;
    let values = values.f_reshape_as(&out)?;
    Ok(out.f_copy_(&if write == Write::Add { values.f_add(&out)? } else { values })?)
}

fn multiply(product: &Product, scalars: &[u8]) -> Result<()> {
    let mut result = read_operand(product.a)?.f_mm(&read_operand(product.b)?)?;
    if let Some(offset) = product.factors {
        let scale: f32 = bytemuck::pod_read_unaligned(&scalars[offset..][..size_of::<f32>()]);
        let _ = result.f_mul_scalar_(f64::from(scale))?;
    }
    write_operand(product.out, &result, product.write)
}

fn convolve(convolution: &Convolution) -> Result<()> {
    let ConvGeometry { image, kernel, stride } = convolution.geometry;
    let [height, width, channels, kernel, stride] =
        [image.height, image.width, image.channels, kernel, stride].map(|size| size as i64);
    let grid = convolution.geometry.output(convolution.filter.rows);
    let read_channels_first = |operand, shape: [i64; 3]| {
        Ok::<_, crate::Error>(
            read_operand(operand)?
                .f_view([-1, shape[0], shape[1], shape[2]])?
                .f_permute([0, 3, 1, 2])?,
        )
    };
    let images = || read_channels_first(convolution.images, [height, width, channels]);
    let filter = || read_channels_first(convolution.filter, [kernel, kernel, channels]);
    let outputs = || {
        read_channels_first(
            convolution.outputs,
            [grid.height, grid.width, grid.channels].map(|size| size as i64),
        )
    };
    let (out, result, write) = match convolution.pass {
        ConvolutionPass::Forward => (
            convolution.outputs,
            images()?.f_conv2d(&filter()?, None::<Tensor>, stride, 0, 1, 1)?,
            Write::Replace,
        ),
        ConvolutionPass::FilterGradient => {
            let patches = images()?.f_unfold(2, kernel, stride)?.f_unfold(3, kernel, stride)?;
            (
                convolution.filter,
                outputs()?.f_tensordot(&patches, [0, 2, 3], [0, 2, 3])?,
                Write::Replace,
            )
        }
        ConvolutionPass::InputGradient => {
            let padding = [(height - kernel) % stride, (width - kernel) % stride];
            let gradient = outputs()?.f_conv_transpose2d(
                &filter()?,
                None::<Tensor>,
                stride,
                0,
                padding,
                1,
                1,
            )?;
            (convolution.images, gradient, Write::Add)
        }
    };
    write_operand(out, &result.f_permute([0, 2, 3, 1])?, write)
}
