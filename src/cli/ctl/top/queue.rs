//! The queue on the screen of `top`, with each sweep folded into one line.

use ratatui::layout::Constraint::{Length, Max};
use ratatui::style::Stylize;
use ratatui::widgets::{Row, Table};
use rungpu_runtime::share::lease::Owner;
use rungpu_runtime::text::plural;

use super::cell;
use crate::admin::status::{Listed, Status};
use crate::table::{memory, span};

/// Waiters of one owner that want the same, and whose names differ only in numbers.
struct Sweep<'a> {
    first: &'a Listed<'a>,
    /// That of the first.
    place: usize,
    count: usize,
}

/// The table, and how many lines it has beneath its heading.
pub fn table(status: &Status, reader: &Owner, max_lines: usize) -> (Table<'static>, usize) {
    let mut sweeps = fold(&status.queue);
    let is_readers = |sweep: &Sweep| sweep.first.entry.owner.key() == reader.key();
    let mut left_out = 0;
    if sweeps.len() > max_lines {
        // The reader's own place is what they look for.
        sweeps.sort_by_key(|sweep| !is_readers(sweep));
        left_out = sweeps.split_off(max_lines - 1).iter().map(|sweep| sweep.count).sum();
        sweeps.sort_by_key(|sweep| sweep.place);
    }
    let mut rows = Vec::from_iter(
        sweeps.iter().map(|sweep| if is_readers(sweep) { row(sweep).bold() } else { row(sweep) }),
    );
    if left_out > 0 {
        rows.push(Row::new(["", "", &format!("and {left_out} more")].map(cell)));
    }
    let heading =
        Row::new(["QUEUE", "OWNER", "JOB", "WANTS", "WAITED", "FOR", "WITHIN"]).reversed();
    let widths = [Length(5), Length(10), Max(32), Length(10), Length(7), Length(5), Length(7)];
    let count = rows.len();
    (Table::new(rows, widths).header(heading), count)
}

fn fold<'a>(queue: &'a [Listed<'a>]) -> Vec<Sweep<'a>> {
    let kind = |waiter: &Listed| {
        (
            waiter.entry.owner.key(),
            wants(waiter),
            waiter.entry.label().replace(|c: char| c.is_ascii_digit(), ""),
        )
    };
    let mut sweeps: Vec<(_, Sweep)> = Vec::new();
    for (waiter, place) in queue.iter().zip(1..) {
        let its_kind = kind(waiter);
        match sweeps.iter_mut().find(|(kind, _)| *kind == its_kind) {
            Some((_, sweep)) => sweep.count += 1,
            None => sweeps.push((its_kind, Sweep { first: waiter, place, count: 1 })),
        }
    }
    sweeps.into_iter().map(|(_, sweep)| sweep).collect()
}

fn row(Sweep { first, place, count }: &Sweep) -> Row<'static> {
    let label = first.entry.label();
    let name = if *count > 1 { format!("{count} like {label}") } else { label.into() };
    Row::new([
        cell(place),
        cell(&first.entry.owner.name),
        cell(name),
        cell(wants(first)),
        cell(span(first.age())),
        cell(first.waits_for()),
        cell(span(first.served_within)),
    ])
}

fn wants(waiter: &Listed) -> String {
    let count = waiter.entry.record().map_or(0, |record| record.count);
    match waiter.share() {
        Some(bytes) => memory(Some(bytes)),
        None => format!("{count} GPU{}", plural(count)),
    }
}
