//! Transfers to the host that do not wait for later commands.

use super::{cuda::AsyncDownload, with_queue};
use crate::{
    Result,
    ops::{Backend, Element, View},
};

/// A host copy of a contiguous view, as it is when [`HostMirror::start`] is called.
pub(crate) struct HostMirror<T> {
    download: Option<AsyncDownload>,
    values: Vec<T>,
}

impl<T: Element> HostMirror<T> {
    /// For views of at most `capacity` elements.
    pub fn new(backend: Backend, capacity: usize) -> Result<Self> {
        let download = match backend {
            Backend::Cuda(index) => Some(AsyncDownload::new(index, capacity * size_of::<T>())?),
            _ => None,
        };
        Ok(Self { download, values: Vec::new() })
    }

    /// Launches the recorded commands, and copies `view` after them. The view must not be written
    /// again before [`HostMirror::finish`], unless either value will do.
    pub fn start(&mut self, view: View<T>) -> Result<()> {
        assert!(view.is_contiguous());
        if view.backend() == Backend::Cpu {
            return Ok(());
        }
        let span = view.to_operand(false).span();
        let stream = with_queue(view.backend(), |queue| queue.flush().map(|()| queue.stream()))?;
        if let Some(download) = &mut self.download {
            return download.start(stream, span);
        }
        // SAFETY: on `cpu-libtorch` the view is host memory, and no command is pending.
        let table = unsafe { view.reshape(1).to_table::<false>() };
        self.values.clear();
        self.values.extend((0..table.cols()).map(|index| table.get(0, index)));
        Ok(())
    }

    /// Waits for the copy of `view`, which must be the one that was started.
    pub fn finish<'a>(&'a mut self, view: View<'a, T>) -> Result<&'a [T]> {
        match &mut self.download {
            Some(download) => Ok(&bytemuck::cast_slice(download.finish()?)[..view.len()]),
            None if view.backend() == Backend::Cpu => Ok(view.slice()),
            None => Ok(&self.values),
        }
    }
}
