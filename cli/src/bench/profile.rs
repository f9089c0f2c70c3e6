//! Where a request's time goes, by kind of operator and by step.

use std::collections::HashMap;
use std::io::Write;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use tindra::backend::{Observer, Step};

use crate::terminal::printable;

#[derive(Default)]
pub struct Profiler(Mutex<Steps>);

/// The steps in the order in which they first ran. Those that agree in everything but their time
/// share a row.
#[derive(Default)]
struct Steps {
    rows: Vec<Row>,
    /// The index of each row, by its operator, label, operations and bytes.
    positions: HashMap<(String, String, u64, u64), usize>,
}

/// Sums over all requests.
#[derive(Clone, Default)]
struct Row {
    operator: String,
    label: String,
    is_fallback: bool,
    calls: u64,
    time: Duration,
    operations: f64,
    bytes: f64,
}

impl Observer for Profiler {
    fn step(&self, step: &Step, work: &mut dyn FnMut()) {
        let start = Instant::now();
        work();
        let time = start.elapsed();
        let row = Row {
            operator: step.operator().to_owned(),
            label: step.label().to_owned(),
            is_fallback: step.is_fallback(),
            calls: 1,
            time,
            operations: step.operations() as f64,
            bytes: step.bytes() as f64,
        };
        let key = (
            row.operator.clone(),
            row.label.clone(),
            step.operations(),
            step.bytes(),
        );
        let Steps { rows, positions } = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let position = *positions.entry(key).or_insert(rows.len());
        match rows.get_mut(position) {
            Some(sum) => sum.add(&row),
            None => rows.push(row),
        }
    }
}

impl Row {
    fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.time += other.time;
        self.operations += other.operations;
        self.bytes += other.bytes;
    }

    /// Billions of `amount` a second, if the backend counted any.
    fn rate(&self, amount: f64) -> Option<f64> {
        (amount > 0.0 && !self.time.is_zero()).then(|| amount / self.time.as_nanos() as f64)
    }
}

pub struct TimeProfile {
    /// One row for each kind of operator, the slowest first.
    kinds: Vec<Row>,
    steps: Vec<Row>,
    requests: f64,
}

impl Profiler {
    pub fn finish(&self, requests: usize) -> TimeProfile {
        let steps = self
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .rows
            .clone();
        let mut kinds: HashMap<(&str, bool), Row> = HashMap::new();
        for step in &steps {
            let empty = || Row {
                operator: step.operator.clone(),
                is_fallback: step.is_fallback,
                ..Row::default()
            };
            kinds
                .entry((&step.operator, step.is_fallback))
                .or_insert_with(empty)
                .add(step);
        }
        let mut kinds: Vec<Row> = kinds.into_values().collect();
        kinds.sort_by_key(|kind| std::cmp::Reverse(kind.time));
        TimeProfile {
            kinds,
            steps,
            requests: requests as f64,
        }
    }
}

impl TimeProfile {
    fn ms(&self, row: &Row) -> f64 {
        1e3 * row.time.as_secs_f64() / self.requests
    }

    pub fn print(&self, out: &mut impl Write) -> Result<()> {
        let total: f64 = self.kinds.iter().map(|kind| self.ms(kind)).sum();
        for (title, rows) in [("step", &self.steps), ("operator", &self.kinds)] {
            writeln!(
                out,
                "{:>10} {:>6} {:>6} {:>8} {:>7}  {title}",
                "ms", "%", "calls", "GFLOP/s", "GB/s"
            )?;
            for row in rows {
                let rate = |amount| {
                    row.rate(amount)
                        .map_or("-".to_owned(), |rate| format!("{rate:.1}"))
                };
                let ms = self.ms(row);
                let share = 100.0 * ms / total;
                let calls = (row.calls as f64 / self.requests).round();
                let flops = rate(row.operations);
                let bandwidth = rate(row.bytes);
                let mark = if row.is_fallback {
                    " (interpreter fallback)"
                } else {
                    ""
                };
                let name = printable(format!("{}{mark}  {}", row.operator, row.label).trim_end());
                writeln!(
                    out,
                    "{ms:10.4} {share:6.1} {calls:6} {flops:>8} {bandwidth:>7}  {name}"
                )?;
            }
            writeln!(out)?;
        }
        Ok(writeln!(
            out,
            "{total:.4} ms of each request is in its steps"
        )?)
    }

    pub fn to_json(&self) -> serde_json::Value {
        let describe = |row: &Row| {
            json!({
                "operator": row.operator,
                "node": row.label,
                "fallback": row.is_fallback,
                "ms": self.ms(row),
                "calls": row.calls as f64 / self.requests,
                "gflop_per_s": row.rate(row.operations),
                "gb_per_s": row.rate(row.bytes),
            })
        };
        let list = |rows: &[Row]| rows.iter().map(describe).collect::<Vec<_>>();
        json!({ "operators": list(&self.kinds), "steps": list(&self.steps) })
    }
}
