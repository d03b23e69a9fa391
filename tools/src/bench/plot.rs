//! A sweep as a picture: bars in the terminal, or an SVG file.

use std::io::{self, Write};

use anyhow::Result;
use plotters::prelude::*;

use super::record::Record;
use crate::units;

const BAR_CELLS: f64 = 48.0;
const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];
const SVG_PIXELS: (u32, u32) = (840, 480);
const COLOURS: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(230, 159, 0), RGBColor(204, 121, 167)];

/// A line of the plot.
type Series = (&'static str, fn(&Record) -> Option<f64>);

const LATENCY: [Series; 3] = [
    ("p50", |record| Some(record.latency.as_ref()?.p50_ns as f64)),
    ("p99", |record| Some(record.latency.as_ref()?.p99_ns as f64)),
    ("p99.9", |record| Some(record.latency.as_ref()?.p999_ns as f64)),
];
const BANDWIDTH: [Series; 1] = [("bandwidth", |record| Some(record.throughput?.gbit_per_s))];

/// What is plotted. Latencies span decades, so their scale is logarithmic.
struct Axis {
    series: &'static [Series],
    is_logarithmic: bool,
}

impl Axis {
    fn of(records: &[Record]) -> Self {
        let is_latency = records.iter().any(|record| record.latency.is_some());
        Self { series: if is_latency { &LATENCY } else { &BANDWIDTH }, is_logarithmic: is_latency }
    }

    fn place(&self, value: f64) -> f64 {
        if self.is_logarithmic { value.max(1.0).log10() } else { value }
    }

    fn label(&self, value: f64) -> String {
        if self.is_logarithmic { units::time(value) } else { format!("{} Gb/s", units::figure(value)) }
    }

    /// The places of the origin and of the greatest value.
    fn span(&self, records: &[Record], series: &[Series]) -> (f64, f64) {
        let places =
            || series.iter().flat_map(|(_, of)| records.iter().filter_map(of)).map(|value| self.place(value));
        let origin =
            if self.is_logarithmic { (places().fold(f64::MAX, f64::min) - 0.05).floor() } else { 0.0 };
        (origin, places().fold(origin + 1e-9, f64::max))
    }
}

pub fn bars(out: &mut impl Write, records: &[Record]) -> io::Result<()> {
    let axis = Axis::of(records);
    let (name, of) = axis.series[0];
    let (origin, top) = axis.span(records, &axis.series[..1]);
    writeln!(out, "\n  {name} by size{}", if axis.is_logarithmic { " (logarithmic)" } else { "" })?;
    for (record, value) in records.iter().filter_map(|record| Some((record, of(record)?))) {
        let eighths = ((axis.place(value) - origin) / (top - origin) * BAR_CELLS * 8.0).round() as usize;
        let bar = "█".repeat(eighths / 8) + EIGHTHS[eighths % 8];
        writeln!(out, "  {:>9} │{bar} {}", units::size(record.size_bytes), axis.label(value))?;
    }
    Ok(())
}

pub fn svg(records: &[Record], title: &str) -> Result<String> {
    let (axis, mut text) = (Axis::of(records), String::new());
    let mut points: Vec<_> =
        records.iter().map(|record| ((record.size_bytes.max(1) as f64).log2(), record)).collect();
    points.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (left, right) =
        points.first().zip(points.last()).map_or((0.0, 0.0), |(first, last)| (first.0, last.0));
    let (origin, top) = axis.span(records, axis.series);
    let top = if axis.is_logarithmic { top.ceil() } else { top * 1.08 };
    // Ticks stand on powers of two, and on a logarithmic scale on powers of ten.
    let stride = ((right - left) / 10.0).ceil().max(1.0) as usize;
    let x_ticks = (left.floor() as u32..=right.ceil() as u32).step_by(stride).map(f64::from).collect();
    let y_count = if axis.is_logarithmic { (top - origin) as usize + 1 } else { 8 };
    {
        let area = SVGBackend::with_string(&mut text, SVG_PIXELS).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(title, ("sans-serif", 20))
            .margin(20)
            .x_label_area_size(45)
            .y_label_area_size(80)
            .build_cartesian_2d(Ticked(left.floor() - 0.3..right.ceil() + 0.3, x_ticks), origin..top)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 15))
            .x_desc("message size")
            .x_label_formatter(&|&power| units::size(1 << power as u32))
            .y_labels(y_count)
            .y_label_formatter(&|&place| {
                axis.label(if axis.is_logarithmic { 10f64.powf(place) } else { place })
            })
            .draw()?;
        for (&(name, of), colour) in axis.series.iter().zip(COLOURS) {
            let line = points.iter().filter_map(|&(x, record)| Some((x, axis.place(of(record)?))));
            chart
                .draw_series(LineSeries::new(line, colour.filled().stroke_width(2)).point_size(3))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2)));
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 15))
            .background_style(WHITE)
            .draw()?;
        area.present()?;
    }
    Ok(text)
}

/// A linear axis with ticks of our choosing.
struct Ticked(std::ops::Range<f64>, Vec<f64>);

impl Ranged for Ticked {
    type FormatOption = plotters::coord::ranged1d::DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (first, last): (i32, i32)) -> i32 {
        first
            + ((value - self.0.start) / (self.0.end - self.0.start) * f64::from(last - first)).round() as i32
    }

    fn key_points<Hint: plotters::coord::ranged1d::KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        self.1.clone()
    }

    fn range(&self) -> std::ops::Range<f64> {
        self.0.clone()
    }
}
