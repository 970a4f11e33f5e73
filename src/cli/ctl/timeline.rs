//! `rungpuctl timeline`.

use std::io::IsTerminal;
use std::rc::Rc;

use anyhow::Result;
use rungpu_linux::clock::unix_time;
use rungpu_runtime::config::Loaded;
use rungpu_runtime::text::{self, OneLine};

use super::moment::{self, in_local_time};
use crate::admin::status::{Facts, Reader};
use crate::admin::timeline::{Kind, Span, Timeline, Track};
use crate::cli::output::{print, print_json};
use crate::table::Table;

const DAY: u64 = 24 * 3600;
const WIDTHS: std::ops::RangeInclusive<usize> = 40..=400;
const USUAL_WIDTH: usize = 100;
const FREE: char = '.';
const LEGEND: &str = "- ended   = running   # reserved   x drained   . free";

#[derive(clap::Args)]
pub struct Args {
    /// Where it begins: 7d (ago), or a date in local time. By default a day ago
    #[arg(long, value_name = "TIME", value_parser = moment::parse_past)]
    since: Option<u64>,
    /// Where it ends: 7d (from now), or a date in local time. By default in three days
    #[arg(long, value_name = "TIME", value_parser = moment::parse_future)]
    until: Option<u64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, loaded: &Loaded) -> Result<()> {
    let since = args.since.unwrap_or_else(|| unix_time().saturating_sub(DAY));
    let until = args.until.unwrap_or_else(|| unix_time().max(since).saturating_add(3 * DAY));
    moment::ensure_is_a_span("timeline", since, until, ["--since", "--until"])?;
    let facts = Facts::gather(loaded, Reader::Collector)?;
    let timeline = Timeline::new(&facts.status(), since, until)?;
    if args.json {
        return print_json(&timeline);
    }
    let has_colour = std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let picture = Picture::new(&timeline, terminal_width(), has_colour);
    print(&format!("{}\n{}", picture.draw(), in_words(&timeline)))
}

fn terminal_width() -> usize {
    let told = std::env::var("COLUMNS").ok().and_then(|columns| text::number(&columns));
    let measured = rustix::termios::tcgetwinsize(std::io::stdout()).ok().map(|it| it.ws_col.into());
    let width = told.or(measured).filter(|width| *width > 0).unwrap_or(USUAL_WIDTH);
    width.clamp(*WIDTHS.start(), *WIDTHS.end())
}

struct Picture<'a> {
    timeline: &'a Timeline,
    /// The columns that the names of the GPUs take, and those that are left for the time.
    margin: usize,
    columns: usize,
    has_colour: bool,
}

impl<'a> Picture<'a> {
    fn new(timeline: &'a Timeline, width: usize, has_colour: bool) -> Self {
        let longest = timeline.gpus.iter().map(|track| track.gpu.len()).max().unwrap_or(0);
        let margin = longest.max("GPU".len()) + 1;
        Self { timeline, margin, columns: width.saturating_sub(margin).max(1), has_colour }
    }

    fn draw(&self) -> String {
        let Timeline { since, until, now, gpus } = self.timeline;
        let margin = self.margin;
        let mut text = format!("From {} to {}\n", in_local_time(*since), in_local_time(*until));
        text += &format!("{:margin$}{}\n", "GPU", self.axis(&moment::marks(*since, *until)));
        for track in gpus {
            text += &format!("{:margin$}{}\n", track.gpu, self.row(track));
        }
        if (*since..*until).contains(now) {
            text += &format!("{:1$}^ now\n", "", margin + self.column_of(*now));
        }
        text + LEGEND + "\n"
    }

    fn column_of(&self, time: u64) -> usize {
        let Timeline { since, until, .. } = *self.timeline;
        let passed = u128::from(time.clamp(since, until) - since);
        let column = passed * self.columns as u128 / u128::from(until - since);
        usize::try_from(column).unwrap_or(0).min(self.columns - 1)
    }

    /// Each mark at its time, as far as there is room.
    fn axis(&self, marks: &[(u64, String)]) -> String {
        let mut axis = String::new();
        for (time, label) in marks {
            let column = self.column_of(*time);
            let has_room = axis.is_empty() || column > axis.len();
            if has_room && column + label.len() < self.columns {
                axis += &format!("{:1$}|{label}", "", column - axis.len());
            }
        }
        axis
    }

    /// A stretch is its owner's name, and then the sign of its kind.
    fn row(&self, track: &Track) -> String {
        let mut spans = Vec::from_iter(track.spans.iter().map(Rc::as_ref));
        spans.sort_by_key(|span| span.kind);
        let mut cells: Vec<Option<(Kind, Option<&str>)>> = vec![None; self.columns];
        for span in spans {
            let first = self.column_of(span.start);
            let last = self.column_of(span.end.unwrap_or(u64::MAX));
            for cell in cells.iter_mut().take(last + 1).skip(first) {
                *cell = Some((span.kind, span.owner.as_deref()));
            }
        }
        let mut row = String::new();
        for stretch in cells.chunk_by(|a, b| a == b) {
            match stretch.first() {
                Some(&Some((kind, owner))) => row += &self.stretch(kind, owner, stretch.len()),
                _ => row.extend(stretch.iter().map(|_| FREE)),
            }
        }
        row
    }

    fn stretch(&self, kind: Kind, owner: Option<&str>, length: usize) -> String {
        let (sign, colour) = match kind {
            Kind::Ended => ('-', "2"),
            Kind::Running => ('=', "32"),
            Kind::Reserved => ('#', "33"),
            Kind::Drained => ('x', "31"),
        };
        // At least one sign stays, so that the kind can be told without colour.
        let name = text::cut(&OneLine(owner.unwrap_or_default()).to_string(), length - 1);
        let drawn: String = name.chars().chain(std::iter::repeat(sign)).take(length).collect();
        if self.has_colour { format!("\x1b[{colour}m{drawn}\x1b[0m") } else { drawn }
    }
}

/// What is there now and what is to come, with the exact times that the picture cannot show.
fn in_words(timeline: &Timeline) -> String {
    let mut lines: Vec<(&Span, Vec<&str>)> = Vec::new();
    for track in &timeline.gpus {
        for span in track.spans.iter().map(Rc::as_ref).filter(|span| span.kind != Kind::Ended) {
            match lines.iter_mut().find(|(other, _)| *other == span) {
                Some((_, gpus)) => gpus.push(&track.gpu),
                None => lines.push((span, vec![&track.gpu])),
            }
        }
    }
    if lines.is_empty() {
        return "Nothing runs or is reserved in this time.\n".into();
    }
    let mut table = Table::new(["GPU", "OWNER", "WHAT", "FROM", "UNTIL"]);
    for (span, gpus) in lines {
        let mut what = match span.kind {
            Kind::Drained => "drained".into(),
            Kind::Reserved => "reserved".into(),
            Kind::Running | Kind::Ended => span.name.clone().unwrap_or_default(),
        };
        if let Some(reason) = &span.reason {
            what += &format!(" ({reason})");
        }
        let owner = span.owner.as_deref().unwrap_or("-");
        let until = span.end.map_or("-".into(), in_local_time);
        table.row([&gpus.join(","), &owner, &what, &in_local_time(span.start), &until]);
    }
    table.render()
}
