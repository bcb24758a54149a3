//! Records the rendered frames of an episode as an animated GIF.

use std::path::Path;

use gif::{Encoder, Repeat};

use crate::{Error, Result, archive::write_atomically, env::VecEnv};

/// 30 seconds at [`FRAME_DELAY_CENTISECONDS`]. Later frames are dropped.
const MAX_FRAMES: usize = 1000;
const FRAME_DELAY_CENTISECONDS: u16 = 3;
/// The fastest setting of the encoder's color quantization.
const QUANTIZE_SPEED: i32 = 30;

/// A GIF recording in progress. Each frame is compressed when it is captured.
#[derive(Default)]
pub struct GifRecorder {
    frames: Vec<gif::Frame<'static>>,
}

impl GifRecorder {
    /// Appends a rendered frame of the first environment in `env`.
    pub fn capture_frame(&mut self, env: &mut dyn VecEnv) -> Result<()> {
        if self.frames.len() == MAX_FRAMES {
            return Ok(());
        }
        let rendered = env.render()?;
        let height = rendered
            .rgb
            .len()
            .checked_div(3 * rendered.width)
            .filter(|height| 3 * height * rendered.width == rendered.rgb.len());
        let (Ok(width), Some(Ok(height @ 1..))) =
            (u16::try_from(rendered.width), height.map(u16::try_from))
        else {
            return Err(Error::env(env.name(), "rendered a frame whose size is invalid for a GIF"));
        };
        let mut frame = gif::Frame::from_rgb_speed(width, height, &rendered.rgb, QUANTIZE_SPEED);
        frame.delay = FRAME_DELAY_CENTISECONDS;
        frame.make_lzw_pre_encoded();
        self.frames.push(frame);
        Ok(())
    }

    /// Writes the recording to `path` as a looping GIF.
    pub fn save(&self, path: &Path) -> Result<()> {
        let encode = || -> Result<_, gif::EncodingError> {
            let (width, height) = self.frames.iter().fold((1, 1), |(width, height), frame| {
                (frame.width.max(width), frame.height.max(height))
            });
            let mut encoder = Encoder::new(Vec::new(), width, height, &[])?;
            encoder.set_repeat(Repeat::Infinite)?;
            self.frames.iter().try_for_each(|frame| encoder.write_lzw_pre_encoded_frame(frame))?;
            encoder.into_inner()
        };
        write_atomically(
            path,
            &encode().map_err(|cause| Error::file(path, format!("cannot be encoded: {cause}")))?,
        )
    }
}
