//! The GPUs on the screen of `top`, with a line for each job on them.

use std::time::Duration;

use ratatui::layout::Constraint::{Length, Max};
use ratatui::style::{Color, Stylize};
use ratatui::widgets::{self, Cell, Table};
use rungpu_runtime::gpu::Device;
use rungpu_runtime::share::lease::Owner;
use rungpu_runtime::share::outside::Outsider;
use rungpu_runtime::text::Span;

use super::cell;
use crate::admin::status::{GpuState, Listed, Row, Status};

/// From this width on there is room for the model and the age, and for longer bars.
const WIDE: u16 = 130;
/// A GPU with more jobs than this has the rest counted.
const MAX_JOBS: usize = 4;
const GIB: u64 = 1 << 30;

#[derive(Default)]
struct Occupant {
    owner: String,
    is_readers: bool,
    name: String,
    age: Option<Duration>,
    left: String,
}

/// GPU, MODEL, LOAD, MEMORY and STATE.
type GpuCells = [Cell<'static>; 5];

/// The table, and how many lines it has beneath its heading.
pub fn table(status: &Status, reader: &Owner, width: u16) -> (Table<'static>, usize) {
    let is_wide = width >= WIDE;
    let bar = if is_wide { 16 } else { 6 };
    let mut lines = Vec::new();
    for row in status.rows() {
        let mut occupants =
            Vec::from_iter(row.own_holders().map(|it| Occupant::holder(it, reader)));
        occupants.extend(row.unrecorded_outsiders().map(|it| Occupant::outsider(it, reader)));
        lines.extend(lines_of(gpu_cells(&row, bar), occupants));
    }
    for gpu in &status.facts.host.missing {
        let cells = [cell(gpu.name()), cell(""), cell(""), cell(""), cell(gpu.state()).red()];
        let holders = status.holders_of(gpu).into_iter();
        lines.extend(lines_of(cells, holders.map(|it| Occupant::holder(it, reader)).collect()));
    }

    let longest_name =
        status.facts.host.devices().map(|it| it.to_string().len()).fold(3, usize::max);
    // The heading and the width of each column, and whether a narrow screen has it.
    let columns = [
        ("GPU", Length(longest_name.try_into().unwrap_or(u16::MAX)), true),
        ("MODEL", Length(22), false),
        ("LOAD", Length(bar + 7), true),
        ("MEMORY, GiB", Length(bar + 10), true),
        ("STATE", Length(8), true),
        ("OWNER", Length(if is_wide { 12 } else { 8 }), true),
        ("JOB", Max(32), true),
        ("AGE", Length(7), false),
        ("LEFT", Length(8), true),
    ];
    let is_shown = columns.map(|(_, _, is_essential)| is_essential || is_wide);
    let row = |cells: Vec<Cell<'static>>| {
        widgets::Row::new(
            cells.into_iter().zip(is_shown).filter_map(|(cell, is_shown)| is_shown.then_some(cell)),
        )
    };
    let heading = row(columns.iter().map(|(name, ..)| cell(name)).collect()).reversed();
    let widths = columns
        .iter()
        .zip(is_shown)
        .filter_map(|((_, width, _), is_shown)| is_shown.then_some(*width));
    let count = lines.len();
    (Table::new(lines.into_iter().map(row), widths).header(heading), count)
}

fn lines_of(mut gpu: GpuCells, mut occupants: Vec<Occupant>) -> Vec<Vec<Cell<'static>>> {
    if occupants.len() > MAX_JOBS {
        occupants.sort_by_key(|occupant| !occupant.is_readers);
        let rest = occupants.split_off(MAX_JOBS - 1);
        occupants
            .push(Occupant { name: format!("and {} more", rest.len()), ..Occupant::default() });
    } else if occupants.is_empty() {
        occupants.push(Occupant::default());
    }
    let line = |Occupant { owner, is_readers, name, age, left }| {
        let age = age.map(|age| Span(age).to_string()).unwrap_or_default();
        let job = [owner, name, age, left]
            .map(|text| if is_readers { cell(text).bold() } else { cell(text) });
        std::mem::replace(&mut gpu, [""; 5].map(cell)).into_iter().chain(job).collect()
    };
    occupants.into_iter().map(line).collect()
}

fn gpu_cells(row: &Row, bar_length: u16) -> GpuCells {
    let Row { device, .. } = row;
    let load = match device.usage().percent {
        Some(percent) => format!("{} {percent:>3}%", bar(percent.into(), 100, bar_length)),
        None => "-".into(),
    };
    let state = row.state();
    let colour = match state {
        GpuState::Free => Color::Green,
        GpuState::Held | GpuState::Ending | GpuState::Kept => Color::Reset,
        GpuState::Busy | GpuState::Reserved | GpuState::Drained => Color::Yellow,
        GpuState::Stuck | GpuState::Damaged => Color::Red,
    };
    [
        cell(device),
        cell(device.model()),
        cell(load).cyan(),
        cell(memory(device, bar_length)).magenta(),
        cell(state.name()).fg(colour),
    ]
}

fn memory(device: &Device, bar_length: u16) -> String {
    let in_gib = |bytes: u64| bytes.saturating_add(GIB / 2) / GIB;
    match (device.usage().memory, device.memory()) {
        (Some(used), Some(size)) => {
            format!("{} {:>3}/{}", bar(used, size, bar_length), in_gib(used), in_gib(size))
        }
        (None, Some(size)) => format!("? of {}", in_gib(size)),
        (_, None) => "-".into(),
    }
}

/// `[|||   ]`, rounded to the nearest stroke.
fn bar(part: u64, whole: u64, length: u16) -> String {
    let strokes =
        part.min(whole).saturating_mul(length.into()).saturating_add(whole / 2) / whole.max(1);
    format!(
        "[{:length$}]",
        "|".repeat(strokes.try_into().unwrap_or(0)),
        length = usize::from(length)
    )
}

impl Occupant {
    fn holder(holder: &Listed, reader: &Owner) -> Self {
        let entry = holder.entry;
        let left = match holder.first_limit() {
            Some(limit) => Span(limit.left).to_string(),
            None if entry.is_outside() => "no lease".into(),
            None if entry.is_monitor() => "monitor".into(),
            None => "no limit".into(),
        };
        Self {
            owner: entry.owner.name.clone(),
            is_readers: entry.owner.key() == reader.key(),
            name: entry.label().into(),
            age: holder.age(),
            left,
        }
    }

    fn outsider(process: &Outsider, reader: &Owner) -> Self {
        Self {
            owner: process.owner.name.clone(),
            is_readers: process.owner.key() == reader.key(),
            name: process.label(),
            age: process.age(),
            left: "no lease".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::bar;

    #[test]
    fn a_bar_keeps_its_length_whatever_the_driver_says() {
        for (part, whole, expected) in [
            (0, 100, "[    ]"),
            (50, 100, "[||  ]"),
            (99, 100, "[||||]"),
            (300, 100, "[||||]"),
            (5, 0, "[    ]"),
        ] {
            assert_eq!(bar(part, whole, 4), expected);
        }
    }
}
