//! Line plots with confidence intervals, as SVG or PNG.

use std::{ops::Range, path::Path};

use plotters::{coord::Shift, prelude::*, style::register_font};

use super::statistics::Estimate;
use crate::{Error, Result, archive::write_atomically};

const FONT: &str = "DejaVu Sans, sans-serif";
/// Width and height in SVG units. A PNG has twice the resolution.
const PANEL_SIZE: (u32, u32) = (520, 340);
const LEGEND_LINE_HEIGHT: u32 = 22;
/// The colorblind-safe palette of Okabe and Ito.
const COLORS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(60, 60, 60),
    RGBColor(190, 180, 40),
];

/// One line of a plot.
#[derive(Clone, Debug)]
pub struct Series {
    /// The legend entry.
    pub label: String,
    /// Each point's x and y.
    pub points: Vec<(f64, Estimate)>,
}

/// One pair of axes.
#[derive(Clone, Debug, Default)]
pub struct Panel {
    /// The title.
    pub title: String,
    /// The label of the x axis.
    pub x_label: String,
    /// The label of the y axis.
    pub y_label: String,
    /// The lines.
    pub series: Vec<Series>,
    /// Whether to plot points with error bars on a logarithmic y axis, instead of curves with
    /// bands.
    pub uses_error_bars: bool,
}

/// Rows of two panels.
#[derive(Clone, Debug)]
pub struct Figure {
    /// The rows.
    pub rows: Vec<[Panel; 2]>,
}

type DrawResult = Result<(), Box<dyn std::error::Error>>;

/// The file format of a figure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlotFormat {
    /// Scalable Vector Graphics.
    Svg,
    /// Portable Network Graphics.
    Png,
}

impl PlotFormat {
    /// The format that the extension of `path` selects.
    pub fn from_path(path: &Path) -> Result<Self> {
        match path.extension().map(|extension| extension.to_ascii_lowercase()) {
            Some(extension) if extension == "svg" => Ok(Self::Svg),
            Some(extension) if extension == "png" => Ok(Self::Png),
            _ => Err(Error::file(path, "must end in .svg or .png")),
        }
    }
}

impl Figure {
    /// Writes the figure in the format that the extension of `path` selects.
    pub fn save(&self, path: &Path) -> Result<()> {
        // The font is embedded, so rendering does not depend on installed fonts.
        register_font(FONT, FontStyle::Normal, dejavu::sans::regular())
            .map_err(|_| Error::file(path, "cannot be rendered: no font"))?;
        let (width, height) =
            (2 * PANEL_SIZE.0, self.rows.iter().map(compute_row_height).sum::<u32>());
        let format = PlotFormat::from_path(path)?;
        let encode = || -> Result<Vec<u8>, Box<dyn std::error::Error>> {
            if format == PlotFormat::Svg {
                let mut text = String::new();
                self.draw(
                    &SVGBackend::with_string(&mut text, (width, height)).into_drawing_area(),
                    1,
                )?;
                return Ok(text.into());
            }
            let (mut rgb, mut bytes) = (vec![0; 12 * width as usize * height as usize], Vec::new());
            self.draw(
                &BitMapBackend::with_buffer(&mut rgb, (2 * width, 2 * height)).into_drawing_area(),
                2,
            )?;
            let mut encoder = png::Encoder::new(&mut bytes, 2 * width, 2 * height);
            encoder.set_color(png::ColorType::Rgb);
            encoder.write_header()?.write_image_data(&rgb)?;
            Ok(bytes)
        };
        write_atomically(
            path,
            &encode().map_err(|cause| Error::file(path, format!("cannot be rendered: {cause}")))?,
        )
    }

    fn draw<B: DrawingBackend<ErrorType: 'static>>(
        &self,
        area: &DrawingArea<B, Shift>,
        scale_factor: u32,
    ) -> DrawResult {
        area.fill(&WHITE)?;
        let mut remaining_area = area.clone();
        for row in &self.rows {
            let row_area;
            (row_area, remaining_area) =
                remaining_area.split_vertically(scale_factor * compute_row_height(row));
            let (panels, legends) = row_area.split_vertically(scale_factor * PANEL_SIZE.1);
            for (panel, area) in row.iter().zip(panels.split_evenly((1, 2))) {
                panel.draw(&area, scale_factor)?;
            }
            let has_shared_legend = row[0]
                .series
                .iter()
                .map(|series| &series.label)
                .eq(row[1].series.iter().map(|series| &series.label));
            for (panel, area) in
                row.iter().zip(legends.split_evenly((1, if has_shared_legend { 1 } else { 2 })))
            {
                panel.draw_legend(&area, scale_factor)?;
            }
        }
        Ok(area.present()?)
    }
}

fn compute_row_height(row: &[Panel; 2]) -> u32 {
    PANEL_SIZE.1 + LEGEND_LINE_HEIGHT * row[0].series.len().max(row[1].series.len()) as u32 + 10
}

impl Panel {
    fn draw<B: DrawingBackend<ErrorType: 'static>>(
        &self,
        area: &DrawingArea<B, Shift>,
        scale_factor: u32,
    ) -> DrawResult {
        let transform_y = |y: f64| if self.uses_error_bars { y.max(1e-30).log10() } else { y };
        let interval_bounds = |y: &Estimate| {
            <[f64; 2]>::from(y.interval.unwrap_or((y.value, y.value))).map(transform_y)
        };
        let points = || self.series.iter().flat_map(|series| &series.points);
        let x_range = compute_axis_range(points().map(|(x, _)| *x));
        let x_range = if self.uses_error_bars { x_range } else { 0.0..x_range.end };
        let y_range = compute_axis_range(points().flat_map(|(_, y)| interval_bounds(y)));
        let y_range =
            if self.uses_error_bars { y_range.start.floor()..y_range.end.ceil() } else { y_range };
        let decade_count = (y_range.end - y_range.start) as usize + 1;

        let mut chart = ChartBuilder::on(area)
            .caption(replace_control_characters(&self.title), (FONT, 18 * scale_factor))
            .margin(12 * scale_factor)
            .margin_right(24 * scale_factor)
            .x_label_area_size(44 * scale_factor)
            .y_label_area_size(68 * scale_factor)
            .build_cartesian_2d(x_range, y_range)?;
        chart
            .configure_mesh()
            .x_desc(&self.x_label)
            .y_desc(&self.y_label)
            .x_labels(if self.uses_error_bars { self.series[0].points.len().min(6) } else { 7 })
            .y_labels(if self.uses_error_bars { decade_count } else { 7 })
            .x_label_formatter(&|x| format_tick(*x))
            .y_label_formatter(&|y| {
                format_tick(if self.uses_error_bars { 10_f64.powf(*y) } else { *y })
            })
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.08).stroke_width(scale_factor))
            .axis_style(BLACK.mix(0.7).stroke_width(scale_factor))
            .set_all_tick_mark_size(4 * scale_factor)
            .label_style((FONT, 14 * scale_factor))
            .axis_desc_style((FONT, 16 * scale_factor))
            .draw()?;

        for (series, color) in self.series.iter().zip(COLORS.iter().cycle()) {
            let band_edge =
                |end: usize| series.points.iter().map(move |(x, y)| (*x, interval_bounds(y)[end]));
            let center_line = series.points.iter().map(|(x, y)| (*x, transform_y(y.value)));
            if self.uses_error_bars {
                chart.draw_series(band_edge(0).zip(band_edge(1)).map(|(low, high)| {
                    PathElement::new([low, high], color.stroke_width(2 * scale_factor))
                }))?;
                chart.draw_series(
                    center_line
                        .clone()
                        .map(|point| Circle::new(point, 3 * scale_factor, color.filled())),
                )?;
            } else {
                chart.draw_series([Polygon::new(
                    band_edge(0).chain(band_edge(1).rev()).collect::<Vec<_>>(),
                    color.mix(0.18),
                )])?;
            }
            chart
                .draw_series(LineSeries::new(center_line, color.stroke_width(2 * scale_factor)))?;
        }
        Ok(())
    }

    fn draw_legend<B: DrawingBackend<ErrorType: 'static>>(
        &self,
        area: &DrawingArea<B, Shift>,
        scale_factor: u32,
    ) -> DrawResult {
        let to_pixels = |x: u32, y: u32| ((scale_factor * x) as i32, (scale_factor * y) as i32);
        for (line, (series, color)) in (0..).zip(self.series.iter().zip(COLORS.iter().cycle())) {
            let y = line * LEGEND_LINE_HEIGHT + 10;
            area.draw(&PathElement::new(
                [to_pixels(80, y), to_pixels(108, y)],
                color.stroke_width(3 * scale_factor),
            ))?;
            area.draw(&Text::new(
                replace_control_characters(&series.label),
                to_pixels(116, y - 7),
                (FONT, 16 * scale_factor),
            ))?;
        }
        Ok(())
    }
}

/// XML cannot represent control characters.
fn replace_control_characters(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// The range of the values, with a margin.
fn compute_axis_range(values: impl Iterator<Item = f64>) -> Range<f64> {
    let (low, high) = values.fold((f64::MAX, f64::MIN), |(low, high), x| (low.min(x), high.max(x)));
    let margin =
        if high - low > 1e-9 * high.abs() { 0.04 * (high - low) } else { 0.5 + 0.01 * high.abs() };
    low - margin..high + margin
}

fn format_tick(value: f64) -> String {
    let (scale, suffix) = match value.abs() {
        1e9.. => (1e9, "G"),
        1e6.. => (1e6, "M"),
        1e4.. => (1e3, "k"),
        _ => (1.0, ""),
    };
    // Rounding to six significant digits removes floating-point error from the label.
    let rounded: f64 = format!("{:.5e}", value / scale).parse().unwrap_or(value);
    format!("{}{suffix}", if rounded.abs() < 1e-12 { 0.0 } else { rounded })
}
