//! Interleaved rounds, and what can be said from them.

use std::time::Duration;

use crate::common::milliseconds;

/// For each round, each contender's milliseconds. The first contender is the measure of the rest.
pub struct Rounds(Vec<Vec<f64>>);

impl Rounds {
    pub fn measure<T>(contenders: &[T], rounds: usize, time: impl Fn(&T) -> Duration) -> Self {
        let round = |round| {
            let mut times = vec![0.0; contenders.len()];
            // Each takes its turn at coming first.
            for turn in (0..contenders.len()).map(|turn| (turn + round) % contenders.len()) {
                times[turn] = milliseconds(time(&contenders[turn]));
            }
            times
        };
        Self((0..rounds).map(round).collect())
    }

    pub fn print_ratios(&self, name: &str) {
        self.print(name, |time, plain| time / plain);
    }

    pub fn print_differences(&self, name: &str) {
        self.print(name, |time, plain| time - plain);
    }

    /// Times are compared within their round, because a shared machine's speed drifts.
    fn print(&self, name: &str, compare: fn(f64, f64) -> f64) {
        let (plain, _) = self.median(|times| times[0]);
        let column = |contender: usize| {
            let (median, margin) = self.median(|times| compare(times[contender], times[0]));
            format!("{median:>8.2} ±{margin:.2}")
        };
        let columns: String = (1..self.0[0].len()).map(column).collect();
        println!("{name:<30}{plain:>7.1} ms{columns}");
    }

    /// With half the width of its 95% confidence interval, which spans √n ranks to either side.
    fn median(&self, of: impl Fn(&[f64]) -> f64) -> (f64, f64) {
        let mut values: Vec<f64> = self.0.iter().map(|times| of(times)).collect();
        values.sort_by(f64::total_cmp);
        let (middle, reach) = (values.len() / 2, values.len().isqrt());
        (values[middle], (values[middle + reach] - values[middle - reach]) / 2.0)
    }
}
