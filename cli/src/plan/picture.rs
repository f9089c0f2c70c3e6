//! The plan as SVG: a row for each partition, with its figures on the left and its arena on the
//! right. Arrows in the margin are the cuts.

use std::io::{self, Write};

use tindra::backend::PlannedBuffer;

use super::report::{Cut, PartitionReport, PlanReport};
use super::size;
use crate::terminal::printable;

const WIDTH: f64 = 1400.0;
const HEADER: f64 = 70.0;
const CARD_LEFT: f64 = 70.0;
const CARD_WIDTH: f64 = 290.0;
const CHART_LEFT: f64 = 450.0;
const CHART_WIDTH: f64 = WIDTH - CHART_LEFT - 30.0;
const CHART_MIDDLE: f64 = CHART_LEFT + CHART_WIDTH / 2.0;
const ROW_GAP: f64 = 56.0;
const LINE_HEIGHT: f64 = 18.0;
/// A generous width for one character of body text.
const CHARACTER_WIDTH: f64 = 7.0;
const CENTRED: &str = r#"text-anchor="middle""#;
const RIGHT_ALIGNED: &str = r#"text-anchor="end""#;
const COLOURS: [&str; 7] = [
    "#8ecae6", "#ffcb77", "#a7d7a0", "#f4a6a3", "#c6b5e8", "#83d6cf", "#e6d8a8",
];

pub fn draw(report: &PlanReport, title: &str, out: &mut impl Write) -> io::Result<()> {
    let row_height = if report.partitions.len() == 1 {
        480.0
    } else {
        200.0
    };
    let top = |row: usize| HEADER + row as f64 * (row_height + ROW_GAP);
    let height = top(report.partitions.len());
    writeln!(
        out,
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" \
         viewBox=\"0 0 {WIDTH} {height}\" font-family=\"sans-serif\" font-size=\"12\" \
         fill=\"#222\">"
    )?;
    writeln!(out, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
    heading(out, report, title)?;
    for (row, partition) in report.partitions.iter().enumerate() {
        let lines = report.describe(partition);
        card(out, &partition.name, &lines, top(row), row_height)?;
        chart(out, partition, top(row), row_height)?;
        for cut in &partition.cuts {
            let from_y = top(cut.from) + row_height - 20.0;
            let to_y = top(row) + 20.0;
            arrow(out, cut, row - cut.from, from_y, to_y)?;
        }
    }
    writeln!(out, "</svg>")
}

fn heading(out: &mut impl Write, report: &PlanReport, title: &str) -> io::Result<()> {
    let style = r#"font-size="17" font-weight="bold""#;
    text(out, (CARD_LEFT, 28.0), style, &shortened(title, 120))?;
    let arena = size(report.arena_bytes());
    let peak = size(report.peak_live_bytes());
    let sizes = if report.dims.is_empty() {
        String::new()
    } else {
        format!(" at {}", report.sizes_in_words())
    };
    let summary =
        format!("A request{sizes} takes {arena} of arena. At most {peak} are live (dashed).");
    text(out, (CARD_LEFT, 48.0), "", &summary)
}

/// Draws a cut in the left margin. The more `rows` it spans, the further out it goes.
fn arrow(out: &mut impl Write, cut: &Cut, rows: usize, from_y: f64, to_y: f64) -> io::Result<()> {
    let bend_x = CARD_LEFT - (12.0 + 14.0 * rows as f64).min(CARD_LEFT - 6.0);
    let tip = escaped(&format!("{}: {}", size(cut.bytes), cut.tensors.join(", ")));
    writeln!(
        out,
        "<path d=\"M{CARD_LEFT} {from_y}H{bend_x}V{to_y}H{CARD_LEFT}m-7 -4l7 4l-7 4\" \
         fill=\"none\" stroke=\"#555\" stroke-width=\"1.5\"><title>{tip}</title></path>"
    )
}

/// A partition's name and figures. Lines that do not fit are left to the tooltip.
fn card(
    out: &mut impl Write,
    name: &str,
    lines: &[String],
    top: f64,
    height: f64,
) -> io::Result<()> {
    let tip = escaped(&lines.join("; "));
    writeln!(
        out,
        "<rect x=\"{CARD_LEFT}\" y=\"{top}\" width=\"{CARD_WIDTH}\" height=\"{height}\" rx=\"6\" \
         fill=\"#f4f6f8\" stroke=\"#999\"><title>{tip}</title></rect>"
    )?;
    let left = CARD_LEFT + 12.0;
    let characters = (CARD_WIDTH / CHARACTER_WIDTH) as usize;
    let name = shortened(name, characters * 2 / 3);
    let style = r#"font-size="15" font-weight="bold""#;
    text(out, (left, top + 25.0), style, &name)?;

    let room = ((height - 40.0) / LINE_HEIGHT) as usize;
    for (index, line) in lines.iter().take(room).enumerate() {
        let is_cut_off = index + 1 == room && lines.len() > room;
        let line = if is_cut_off { "…" } else { line };
        let y = top + 48.0 + index as f64 * LINE_HEIGHT;
        text(out, (left, y), "", &shortened(line, characters))?;
    }
    Ok(())
}

/// A chart's place and scale. Steps go to the right, and offsets in the arena go up.
struct ChartAxes {
    top: f64,
    height: f64,
    steps: usize,
    arena_bytes: usize,
}

impl ChartAxes {
    fn x(&self, step: usize) -> f64 {
        CHART_LEFT + CHART_WIDTH * step as f64 / self.steps as f64
    }

    fn y(&self, offset: usize) -> f64 {
        self.top + self.height * (1.0 - offset as f64 / self.arena_bytes as f64)
    }

    fn draw(&self, out: &mut impl Write) -> io::Result<()> {
        for offset in ticks(self.arena_bytes) {
            let y = self.y(offset);
            writeln!(
                out,
                r##"<path d="M{CHART_LEFT} {y:.1}h-5" stroke="#999"/>"##
            )?;
            let words = size(offset).to_string();
            text(out, (CHART_LEFT - 8.0, y + 4.0), RIGHT_ALIGNED, &words)?;
        }
        let bottom = self.top + self.height;
        for step in ticks(self.steps) {
            let x = self.x(step);
            writeln!(out, r##"<path d="M{x:.1} {bottom}v5" stroke="#999"/>"##)?;
            text(out, (x, bottom + 18.0), CENTRED, &step.to_string())?;
        }
        text(out, (CHART_MIDDLE, bottom + 34.0), CENTRED, "step")
    }
}

/// A partition's arena, with a box for each buffer and a dashed line at the peak of live bytes.
fn chart(
    out: &mut impl Write,
    partition: &PartitionReport,
    top: f64,
    height: f64,
) -> io::Result<()> {
    writeln!(
        out,
        "<rect x=\"{CHART_LEFT}\" y=\"{top}\" width=\"{CHART_WIDTH}\" height=\"{height}\" \
         fill=\"none\" stroke=\"#999\"/>"
    )?;
    let arena_bytes = partition.memory.arena();
    let buffers = partition.memory.buffers();
    let centre = (CHART_MIDDLE, top + height / 2.0);
    if arena_bytes == 0 {
        return text(out, centre, CENTRED, "This partition needs no arena.");
    }
    if buffers.is_empty() {
        return text(out, centre, CENTRED, "This backend does not plan offsets.");
    }

    let steps = buffers
        .iter()
        .map(|buffer| buffer.steps().end() + 1)
        .fold(partition.steps.len(), usize::max);
    let axes = ChartAxes {
        top,
        height,
        steps,
        arena_bytes,
    };
    axes.draw(out)?;
    let visible = buffers.iter().filter(|buffer| !buffer.bytes().is_empty());
    for (buffer, colour) in visible.zip(COLOURS.iter().cycle()) {
        buffer_box(out, partition, &axes, buffer, colour)?;
    }
    let peak = axes.y(partition.peak_live_bytes);
    writeln!(
        out,
        "<path d=\"M{CHART_LEFT} {peak:.1}h{CHART_WIDTH}\" stroke=\"#c22\" stroke-width=\"1.5\" \
         stroke-dasharray=\"6 4\"/>"
    )
}

fn buffer_box(
    out: &mut impl Write,
    partition: &PartitionReport,
    axes: &ChartAxes,
    buffer: &PlannedBuffer,
    colour: &str,
) -> io::Result<()> {
    let (first, last) = buffer.steps().into_inner();
    let bytes = buffer.bytes();
    let writer = match partition.steps.get(first) {
        Some(step) => format!(" ({})", step.operator()),
        None => String::new(),
    };
    let tip = escaped(&format!(
        "{}: {} bytes at {}, steps {first}{writer} to {last}",
        buffer.label(),
        bytes.len(),
        bytes.start
    ));

    let left = axes.x(first);
    let top = axes.y(bytes.end);
    let width = axes.x(last + 1) - left;
    let height = axes.y(bytes.start) - top;
    // A narrow box gets a thinner outline, so that its colour still shows.
    let stroke = (width / 8.0).min(0.5);
    writeln!(
        out,
        "<rect x=\"{left:.2}\" y=\"{top:.2}\" width=\"{width:.2}\" height=\"{height:.2}\" \
         fill=\"{colour}\" stroke=\"#444\" stroke-width=\"{stroke:.2}\"><title>{tip}</title></rect>"
    )?;
    let centre = (left + width / 2.0, top + height / 2.0);
    label(out, buffer.label(), centre, width, height)
}

/// Writes a name along the longer side of its box, if there is room.
fn label(
    out: &mut impl Write,
    name: &str,
    (x, y): (f64, f64),
    width: f64,
    height: f64,
) -> io::Result<()> {
    let characters = (width.max(height) / CHARACTER_WIDTH) as usize;
    if width.min(height) < 12.0 || characters < 7 {
        return Ok(());
    }
    let angle = if height > width { -90 } else { 0 };
    let style = format!(
        "font-size=\"10\" text-anchor=\"middle\" pointer-events=\"none\" \
         transform=\"rotate({angle} {x:.1} {y:.1})\""
    );
    text(out, (x, y + 3.5), &style, &shortened(name, characters))
}

/// Up to about eight round numbers from 0 to `most`.
fn ticks(most: usize) -> impl Iterator<Item = usize> {
    let power = 10usize.pow((most / 8).max(1).ilog10());
    let spacing = [1, 2, 5]
        .into_iter()
        .map(|factor| factor * power)
        .find(|spacing| most / spacing <= 8);
    (0..=most).step_by(spacing.unwrap_or(10 * power))
}

fn text(out: &mut impl Write, (x, y): (f64, f64), attributes: &str, words: &str) -> io::Result<()> {
    writeln!(
        out,
        r#"<text x="{x:.1}" y="{y:.1}" {attributes}>{}</text>"#,
        escaped(words)
    )
}

/// Leaves out the middle, since names in a model tend to differ at their ends.
fn shortened(words: &str, most: usize) -> String {
    let count = words.chars().count();
    if count <= most {
        return words.to_owned();
    }
    let start = words.chars().take(most / 2);
    let end = words.chars().skip(count - (most - 1) / 2);
    start.chain(['…']).chain(end).collect()
}

/// Text as XML content, which can hold neither control characters nor U+FFFE and U+FFFF.
fn escaped(words: &str) -> String {
    let words = printable(words).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    words
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use tindra::backend::{Memory, PlannedBuffer};

    use super::{PartitionReport, PlanReport, draw};

    #[test]
    fn buffers_are_drawn_to_scale_and_names_stay_text() {
        let name = "</text><b>&\u{1b}\u{ffff}";
        let partition = PartitionReport {
            name: name.into(),
            backend: name.into(),
            devices: vec![name.into()],
            replication: 1,
            bytes: 100,
            estimated_ms: 0.0,
            memory: Memory::new(0, 100).with_buffers(vec![PlannedBuffer::new(name, 0..25, 1..=1)]),
            peak_live_bytes: 25,
            steps: Vec::new(),
            cuts: Vec::new(),
        };
        let report = PlanReport {
            dims: [(name.into(), 1)].into(),
            assumed: Vec::new(),
            partitions: vec![partition],
        };
        let mut svg = Vec::new();
        draw(&report, name, &mut svg).unwrap();
        let svg = String::from_utf8(svg).unwrap();
        assert!(
            svg.contains(r#"<rect x="910.00" y="430.00" width="460.00" height="120.00""#),
            "{svg}"
        );
        assert!(svg.contains("&lt;/text&gt;&lt;b&gt;&amp;"));
        assert!(!svg.contains("<b>") && !svg.contains(['\u{1b}', '\u{ffff}']));
    }
}
