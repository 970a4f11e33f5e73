//! Text in columns, and CSV.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use rungpu_runtime::text::{OneLine, Span};

pub struct Table<const N: usize> {
    rows: Vec<[String; N]>,
    columns: Columns<N>,
}

impl<const N: usize> Table<N> {
    pub fn new(heading: [&str; N]) -> Self {
        let heading = heading.map(str::to_owned);
        Self { columns: Columns::fitting(&heading), rows: vec![heading] }
    }

    pub fn row(&mut self, values: [&dyn ToString; N]) {
        let row = cells(values);
        self.columns.fit(&row);
        self.rows.push(row);
    }

    pub fn render(&self) -> String {
        self.rows.iter().map(|row| self.columns.line(row)).collect()
    }
}

/// The values as text that cannot break a line or drive a terminal.
pub fn cells<const N: usize>(values: [&dyn ToString; N]) -> [String; N] {
    values.map(|value| OneLine(&value.to_string()).to_string())
}

/// The widths of a table's columns.
pub struct Columns<const N: usize>([usize; N]);

impl<const N: usize> Columns<N> {
    pub fn fitting(row: &[String; N]) -> Self {
        let mut columns = Self([0; N]);
        columns.fit(row);
        columns
    }

    pub fn fit(&mut self, row: &[String; N]) {
        for (width, cell) in self.0.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }

    pub fn line(&self, row: &[String; N]) -> String {
        let padded = row.iter().zip(self.0).map(|(cell, width)| format!("{cell:width$}  "));
        format!("{}\n", padded.collect::<String>().trim_end())
    }
}

pub struct Csv<W: Write, const N: usize>(csv::Writer<W>);

impl<W: Write, const N: usize> Csv<W, N> {
    pub fn new(out: W, heading: [&str; N]) -> Result<Self> {
        let mut csv = Self(csv::Writer::from_writer(out));
        csv.row(heading.each_ref().map(|name| name as &dyn ToString))?;
        Ok(csv)
    }

    /// A spreadsheet would run a cell that begins like a formula, so such a cell gets an apostrophe.
    pub fn row(&mut self, values: [&dyn ToString; N]) -> Result<()> {
        let as_text = |cell: String| {
            let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']);
            if is_formula { format!("'{cell}") } else { cell }
        };
        // A closed pipe must stay recognisable.
        self.0.write_record(cells(values).map(as_text)).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(error) => error.into(),
            other => io::Error::other(format!("{other:?}")).into(),
        })
    }

    pub fn end(mut self) -> Result<()> {
        Ok(self.0.flush()?)
    }
}

/// Bytes as `nvidia-smi` shows them.
pub fn memory(bytes: Option<u64>) -> String {
    bytes.map_or("-".into(), |bytes| format!("{} MiB", bytes >> 20))
}

pub fn span(time: Option<Duration>) -> String {
    time.map_or("-".into(), |time| Span(time).to_string())
}
