//! `rungpuctl top`: the status, kept up to date on one screen.

mod gpus;
mod queue;

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::{Line, Text};
use ratatui::widgets::{Cell, TableState};
use ratatui::{DefaultTerminal, Frame};
use rungpu_runtime::config::Loaded;
use rungpu_runtime::share::lease::Owner;
use rungpu_runtime::text::OneLine;

use super::status::own;
use crate::admin::status::{Facts, Fault, Reader, Status};

const PERIOD: Duration = Duration::from_secs(2);
/// How many lines Page Up and Page Down scroll.
const PAGE: usize = 10;

pub fn run() -> Result<()> {
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        "`top` needs a terminal; use `rungpuctl status` in scripts"
    );
    let mut terminal = ratatui::try_init()?;
    // The screen shows the faults, and a warning would be written across it.
    let level = log::max_level();
    log::set_max_level(log::LevelFilter::Off);
    let outcome = show(&mut terminal);
    ratatui::restore();
    log::set_max_level(level);
    outcome
}

fn show(terminal: &mut DefaultTerminal) -> Result<()> {
    let reader = own::caller();
    let mut first_line = 0;
    loop {
        let facts = Facts::gather(&Loaded::read(), Reader::Person)?;
        let status = facts.status();
        let next_look = Instant::now() + PERIOD;
        loop {
            terminal.draw(|frame| draw(frame, &status, &reader, &mut first_line))?;
            if !event::poll(next_look.saturating_duration_since(Instant::now()))? {
                break;
            }
            let Event::Key(KeyEvent { code, modifiers, .. }) = event::read()? else { continue };
            match code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Down | KeyCode::Char('j') => first_line += 1,
                KeyCode::Up | KeyCode::Char('k') => first_line = first_line.saturating_sub(1),
                KeyCode::PageDown | KeyCode::Char(' ') => first_line += PAGE,
                KeyCode::PageUp => first_line = first_line.saturating_sub(PAGE),
                _ => {}
            }
        }
    }
}

/// The queue and the quota always have their room. The GPUs scroll in the rest.
fn draw(frame: &mut Frame, status: &Status, reader: &Owner, first_line: &mut usize) {
    let area = frame.area();
    let (gpus, gpu_lines) = gpus::table(status, reader, area.width);
    let (queue, queue_lines) = queue::table(status, reader, usize::from(area.height / 4).max(2));
    let fault = |Fault { part, message }: &Fault| {
        Line::from(OneLine(&format!("Fault in the {part}: {message}")).to_string()).red()
    };
    let mut notes = Text::from_iter(status.facts.faults.iter().map(fault));
    notes.push_line(OneLine(&own::quota(status, reader)).to_string());

    let with_heading = |lines: usize| if lines == 0 { 0 } else { lines + 2 };
    let below = with_heading(queue_lines) + notes.height() + 1;
    let room = usize::from(area.height).saturating_sub(below + with_heading(1) - 1).max(1);
    let shown = gpu_lines.min(room);
    *first_line = (*first_line).min(gpu_lines - shown);
    let keys = if shown < gpu_lines {
        format!(
            "Lines {}-{} of {gpu_lines}. The arrow keys scroll, and q quits.",
            *first_line + 1,
            *first_line + shown
        )
    } else {
        "q quits.".into()
    };
    notes.push_line(keys.dim());

    let heights = [with_heading(shown), with_heading(queue_lines), notes.height()];
    let length = |height: usize| Constraint::Length(height.try_into().unwrap_or(u16::MAX));
    let [top, middle, bottom] = Layout::vertical(heights.map(length)).areas(area);
    frame.render_stateful_widget(gpus, top, &mut TableState::new().with_offset(*first_line));
    frame.render_widget(queue, middle);
    frame.render_widget(notes, bottom);
}

/// Names are their users' text, and must not steer the terminal.
fn cell(text: impl ToString) -> Cell<'static> {
    Cell::from(OneLine(&text.to_string()).to_string())
}
