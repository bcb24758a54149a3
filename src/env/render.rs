//! Rendered frames, and a rasterizer for simple environments.

const WIDTH: usize = 360;
const HEIGHT: usize = 240;

/// An RGB image, top row first.
#[derive(Clone, Debug)]
pub struct Frame {
    /// The width in pixels.
    pub width: usize,
    /// Red, green and blue for each pixel.
    pub rgb: Vec<u8>,
}

/// A line segment with round caps, in a viewport with x from −1.5 to 1.5 and y from −1 to 1,
/// upwards.
#[derive(Clone, Copy, Debug)]
pub struct Stroke {
    /// The start point.
    pub from: [f64; 2],
    /// The end point. If it equals `from`, the stroke is a disc.
    pub to: [f64; 2],
    /// Half the line width.
    pub radius: f64,
    /// Red, green and blue.
    pub color: [u8; 3],
}

impl Stroke {
    /// The color of static geometry.
    pub const GROUND: [u8; 3] = [90, 90, 90];
    /// The color of the controlled body.
    pub const BODY: [u8; 3] = [0, 114, 178];
    /// The highlight color.
    pub const ACCENT: [u8; 3] = [230, 159, 0];

    /// A line.
    pub fn line(from: [f64; 2], to: [f64; 2], radius: f64, color: [u8; 3]) -> Self {
        Self { from, to, radius, color }
    }

    /// A disc.
    pub fn disc(center: [f64; 2], radius: f64, color: [u8; 3]) -> Self {
        Self::line(center, center, radius, color)
    }

    /// A rod from `pivot`, at an angle clockwise from straight up.
    pub fn rod(pivot: [f64; 2], angle: f64, length: f64, color: [u8; 3]) -> Self {
        Self::line(
            pivot,
            [pivot[0] + length * angle.sin(), pivot[1] + length * angle.cos()],
            0.04,
            color,
        )
    }

    fn contains_point(&self, [x, y]: [f64; 2]) -> bool {
        let (direction, offset) = (
            [self.to[0] - self.from[0], self.to[1] - self.from[1]],
            [x - self.from[0], y - self.from[1]],
        );
        let dot = |a: [f64; 2], b: [f64; 2]| a[0] * b[0] + a[1] * b[1];
        let nearest = (dot(offset, direction) / dot(direction, direction).max(f64::MIN_POSITIVE))
            .clamp(0.0, 1.0);
        let distance = [offset[0] - nearest * direction[0], offset[1] - nearest * direction[1]];
        dot(distance, distance) <= self.radius * self.radius
    }
}

impl Frame {
    /// Rasterizes `strokes` in order, on a white background.
    pub fn from_strokes(strokes: &[Stroke]) -> Self {
        let (scale, center) = (HEIGHT as f64 / 2.0, [WIDTH as f64 / 2.0, HEIGHT as f64 / 2.0]);
        let mut rgb = vec![u8::MAX; 3 * WIDTH * HEIGHT];
        for stroke in strokes {
            let pixel_range = |axis: usize, pixels: usize| {
                let (a, b) = (stroke.from[axis], stroke.to[axis]);
                let to_pixel = |coordinate: f64| {
                    ((center[axis] + scale * coordinate) as usize).min(pixels - 1)
                };
                to_pixel(a.min(b) - stroke.radius)..=to_pixel(a.max(b) + stroke.radius)
            };
            for (y, x) in
                pixel_range(1, HEIGHT).flat_map(|y| pixel_range(0, WIDTH).map(move |x| (y, x)))
            {
                if stroke.contains_point([
                    (x as f64 + 0.5 - center[0]) / scale,
                    (y as f64 + 0.5 - center[1]) / scale,
                ]) {
                    rgb[3 * ((HEIGHT - 1 - y) * WIDTH + x)..][..3].copy_from_slice(&stroke.color);
                }
            }
        }
        Self { width: WIDTH, rgb }
    }
}
