//! The plan as SVG: a row for each partition, with its figures on the left and its arena on the
//! right. Arrows in the margin are the cuts.

use std::io::{self, Write};

use super::report::{Partition, Report};
use super::size;
use crate::terminal::printable;

const WIDTH: f64 = 1400.0;
const HEADER: f64 = 70.0;
const CARD_LEFT: f64 = 70.0;
const CARD_WIDTH: f64 = 290.0;
const CHART_LEFT: f64 = 450.0;
const CHART_WIDTH: f64 = WIDTH - CHART_LEFT - 30.0;
const ROW_GAP: f64 = 56.0;
const LINE_HEIGHT: f64 = 18.0;
/// A generous width for one character of body text.
const CHARACTER_WIDTH: f64 = 7.0;
const COLOURS: [&str; 7] = [
    "#8ecae6", "#ffcb77", "#a7d7a0", "#f4a6a3", "#c6b5e8", "#83d6cf", "#e6d8a8",
];

pub fn draw(report: &Report, title: &str, out: &mut impl Write) -> io::Result<()> {
    let row_height = if report.partitions.len() == 1 {
        480.0
    } else {
        200.0
    };
    let top = |row: usize| HEADER + row as f64 * (row_height + ROW_GAP);
    let height = top(report.partitions.len());
    writeln!(
        out,
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#222">
<rect width="100%" height="100%" fill="white"/>"##
    )?;
    text(
        out,
        (CARD_LEFT, 28.0),
        r#"font-size="17" font-weight="bold""#,
        &shortened(title, 120),
    )?;
    let (arena, peak) = (size(report.arena_bytes()), size(report.peak_live_bytes()));
    let sizes = if report.dims.is_empty() {
        String::new()
    } else {
        format!(" at {}", report.sizes_in_words())
    };
    let summary =
        format!("A request{sizes} takes {arena} of arena. At most {peak} are live (dashed).");
    text(out, (CARD_LEFT, 48.0), "", &summary)?;
    for (row, partition) in report.partitions.iter().enumerate() {
        card(
            out,
            &partition.name,
            &report.describe(partition),
            top(row),
            row_height,
        )?;
        chart(out, partition, top(row), row_height)?;
        for cut in &partition.cuts {
            let bend = CARD_LEFT - (12.0 + 14.0 * (row - cut.from) as f64).min(CARD_LEFT - 6.0);
            let (from, to) = (top(cut.from) + row_height - 20.0, top(row) + 20.0);
            writeln!(
                out,
                r##"<path d="M{CARD_LEFT} {from}H{bend}V{to}H{CARD_LEFT}m-7 -4l7 4l-7 4" fill="none" stroke="#555" stroke-width="1.5"><title>{}</title></path>"##,
                escaped(&format!("{}: {}", size(cut.bytes), cut.tensors.join(", ")))
            )?;
        }
    }
    writeln!(out, "</svg>")
}

fn card(
    out: &mut impl Write,
    name: &str,
    lines: &[String],
    top: f64,
    height: f64,
) -> io::Result<()> {
    writeln!(
        out,
        r##"<rect x="{CARD_LEFT}" y="{top}" width="{CARD_WIDTH}" height="{height}" rx="6" fill="#f4f6f8" stroke="#999"><title>{}</title></rect>"##,
        escaped(&lines.join("; "))
    )?;
    let (left, characters) = (CARD_LEFT + 12.0, (CARD_WIDTH / CHARACTER_WIDTH) as usize);
    text(
        out,
        (left, top + 25.0),
        r#"font-size="15" font-weight="bold""#,
        &shortened(name, characters * 2 / 3),
    )?;
    let room = ((height - 40.0) / LINE_HEIGHT) as usize;
    for (index, line) in lines.iter().take(room).enumerate() {
        let line = if index + 1 == room && lines.len() > room {
            "…"
        } else {
            line
        };
        text(
            out,
            (left, top + 48.0 + index as f64 * LINE_HEIGHT),
            "",
            &shortened(line, characters),
        )?;
    }
    Ok(())
}

fn chart(out: &mut impl Write, partition: &Partition, top: f64, height: f64) -> io::Result<()> {
    let (arena, buffers) = (partition.memory.arena(), partition.memory.buffers());
    writeln!(
        out,
        r##"<rect x="{CHART_LEFT}" y="{top}" width="{CHART_WIDTH}" height="{height}" fill="none" stroke="#999"/>"##
    )?;
    let middle = CHART_LEFT + CHART_WIDTH / 2.0;
    if arena == 0 || buffers.is_empty() {
        let note = if arena == 0 {
            "This partition needs no arena."
        } else {
            "This backend does not plan offsets."
        };
        return text(
            out,
            (middle, top + height / 2.0),
            r#"text-anchor="middle""#,
            note,
        );
    }
    let steps = buffers
        .iter()
        .map(|buffer| buffer.steps().end() + 1)
        .fold(partition.steps.len(), usize::max);
    let x = |step: usize| CHART_LEFT + CHART_WIDTH * step as f64 / steps as f64;
    let y = |offset: usize| top + height * (1.0 - offset as f64 / arena as f64);
    for offset in ticks(arena) {
        writeln!(
            out,
            r##"<path d="M{CHART_LEFT} {:.1}h-5" stroke="#999"/>"##,
            y(offset)
        )?;
        text(
            out,
            (CHART_LEFT - 8.0, y(offset) + 4.0),
            r#"text-anchor="end""#,
            &size(offset).to_string(),
        )?;
    }
    for step in ticks(steps) {
        writeln!(
            out,
            r##"<path d="M{:.1} {}v5" stroke="#999"/>"##,
            x(step),
            top + height
        )?;
        text(
            out,
            (x(step), top + height + 18.0),
            r#"text-anchor="middle""#,
            &step.to_string(),
        )?;
    }
    text(
        out,
        (middle, top + height + 34.0),
        r#"text-anchor="middle""#,
        "step",
    )?;

    for (buffer, colour) in buffers
        .iter()
        .filter(|buffer| !buffer.bytes().is_empty())
        .zip(COLOURS.iter().cycle())
    {
        let ((first, last), bytes) = (buffer.steps().into_inner(), buffer.bytes());
        let (left, upper) = (x(first), y(bytes.end));
        let (width, tall) = (x(last + 1) - left, y(bytes.start) - upper);
        let writer = partition
            .steps
            .get(first)
            .map_or(String::new(), |step| format!(" ({})", step.operator()));
        let tip = format!(
            "{}: {} bytes at {}, steps {first}{writer} to {last}",
            buffer.label(),
            bytes.len(),
            bytes.start
        );
        writeln!(
            out,
            r##"<rect x="{left:.2}" y="{upper:.2}" width="{width:.2}" height="{tall:.2}" fill="{colour}" stroke="#444" stroke-width="{:.2}"><title>{}</title></rect>"##,
            (width / 8.0).min(0.5),
            escaped(&tip)
        )?;
        label(
            out,
            buffer.label(),
            (left + width / 2.0, upper + tall / 2.0),
            width,
            tall,
        )?;
    }
    let peak = y(partition.peak_live_bytes);
    writeln!(
        out,
        r##"<path d="M{CHART_LEFT} {peak:.1}h{CHART_WIDTH}" stroke="#c22" stroke-width="1.5" stroke-dasharray="6 4"/>"##
    )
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
        r#"font-size="10" text-anchor="middle" pointer-events="none" transform="rotate({angle} {x:.1} {y:.1})""#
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
    words
        .chars()
        .take(most / 2)
        .chain(['…'])
        .chain(words.chars().skip(count - (most - 1) / 2))
        .collect()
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

    use super::{Partition, Report, draw};

    #[test]
    fn buffers_are_drawn_to_scale_and_names_stay_text() {
        let name = "</text><b>&\u{1b}\u{ffff}";
        let partition = Partition {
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
        let report = Report {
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
