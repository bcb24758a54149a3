//! The per-pixel offset and the scale that an image gets before a network sees it.
//!
//! Most of a frame never changes. Left in, it dominates the few pixels that matter, and it is the same
//! in every sample, which K-FAC's model of a convolution takes for far less curvature than it is.

use crate::{
    Result,
    ops::{Backend, Matrix},
};

/// A scene that is nearly static at first may change a lot later, so its scale is limited.
const MAX_SCALE: f64 = 8.0;

/// A pixel that has the same byte in this fraction of the images counts as static.
const STATIC_PIXEL_FRACTION: f64 = 2.0 / 3.0;

/// Turns an image x, from 0 to 1 and channels last, into scale·x + offsets.
#[derive(Debug)]
pub struct ImageNormalizer {
    /// The same for every pixel.
    pub scale: f32,
    /// One row, with a value for each pixel.
    pub offsets: Matrix,
}

impl ImageNormalizer {
    /// The one that centres each pixel of these images, and gives them unit variance overall. Each
    /// has `size` bytes up to `max`.
    ///
    /// A static pixel is centred on its mode instead of its mean. It is then exactly zero whenever no
    /// object covers it, which saves convolutions most of their work.
    pub(super) fn fit(images: &[u8], size: usize, max: u8, backend: Backend) -> Result<Self> {
        let (count, mut variance) = ((images.len() / size) as f64, 0.0);
        let centers = (0..size).map(|pixel| {
            let (bytes, mut histogram) = (images[pixel..].iter().step_by(size), [0; 256]);
            bytes.clone().for_each(|&byte| histogram[usize::from(byte)] += 1);
            let values = bytes.map(|&byte| f64::from(byte));
            let mean = values.clone().sum::<f64>() / count;
            variance += values.map(|value| (value - mean).powi(2)).sum::<f64>() / count;
            let mode = histogram
                .iter()
                .position(|&frequency| f64::from(frequency) >= STATIC_PIXEL_FRACTION * count);
            mode.map_or(mean as f32, |byte| byte as f32)
        });
        let centers: Vec<f32> = centers.collect();
        let scale = (f64::from(max) / (variance / size as f64).sqrt()).min(MAX_SCALE) as f32;
        // This rounds as the scaling of an image does.
        let offsets = centers.iter().map(|center| -(scale / f32::from(max) * center));
        Self::new(scale, &offsets.collect::<Vec<_>>(), backend)
    }

    pub(super) fn new(scale: f32, offsets: &[f32], backend: Backend) -> Result<Self> {
        Ok(Self { scale, offsets: Matrix::from_values(backend, 1, offsets.len(), offsets)? })
    }

    pub(super) fn copy_all(normalizers: &[Self], backend: Backend) -> Result<Vec<Self>> {
        normalizers
            .iter()
            .map(|other| Ok(Self { scale: other.scale, offsets: other.offsets.copy_to(backend)? }))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ops, spaces::ImageShape};

    #[test]
    fn a_static_pixel_becomes_exactly_zero_and_a_varying_one_loses_its_mean() -> Result<()> {
        let shape = ImageShape { height: 1, width: 2, channels: 1 };
        for mode in 0..=u8::MAX {
            let images = [mode, 10, mode, 20, !mode, 30, mode, 20];
            let normalizer = ImageNormalizer::fit(&images, 2, u8::MAX, Backend::Cpu)?;
            let (mut input, scale) = (Matrix::zeros(Backend::Cpu, 1, 2)?, normalizer.scale / 255.0);
            let pixels = Matrix::from_values(Backend::Cpu, 1, 2, &[mode, 25])?;
            ops::load_pixels(input.view_mut(), pixels.view(), shape, false, scale)?;
            ops::add_row(input.view_mut(), normalizer.offsets.view())?;
            let input = input.to_vec()?;
            assert!(input[0] == 0.0 && (input[1] / scale - 5.0).abs() < 1e-4, "{mode}: {input:?}");
        }
        Ok(())
    }
}
