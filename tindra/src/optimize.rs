use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

use tindra_backend::{Error, Parallel, Result, Run, Serial};
use tindra_ir::{Bindings, Graph, Op, Value};

/// Constant folding may always use this many bytes. It may use more only if the operands together
/// are as large, so that a small model cannot fold into a huge one.
const MIN_FOLD_BYTES: usize = 1 << 20;

/// Work is counted in the interpreter's checkpoints, which come about every 100 µs. Unlike a clock,
/// they make a model fold alike on every machine.
///
/// A fold gets one checkpoint for so many bytes of its operands, which is enough for linear time.
const BYTES_PER_CHECKPOINT: usize = 1 << 10;
/// Beyond that, one fold may take this many checkpoints, and all folds together the second number.
const EXTRA_CHECKPOINTS_EACH: usize = 256;
const EXTRA_CHECKPOINTS: usize = 8192;

/// [Rewrites](tindra_ir::rewrite) a graph as a [`Model`](crate::Model) does, folding constants on
/// the interpreter. A node that would take long to fold is left to be computed by each request.
pub fn optimize(graph: Graph) -> Graph {
    let extra_left = Cell::new(EXTRA_CHECKPOINTS);
    tindra_ir::rewrite(graph, &|op, operands| fold(op, operands, &extra_left))
}

/// Evaluates a node whose operands are all constants. `None` leaves it to be computed at run time.
fn fold(op: &Op, operands: &[Value], extra_left: &Cell<usize>) -> Option<Vec<Value>> {
    let operand_bytes: usize = operands
        .iter()
        .filter_map(|value| value.tensor().ok())
        .map(|tensor| tensor.bytes().len())
        .sum();
    let largest_result = operand_bytes.max(MIN_FOLD_BYTES);

    let extra = extra_left.get().min(EXTRA_CHECKPOINTS_EACH);
    let work = WorkLimit(AtomicUsize::new(
        extra + operand_bytes / BYTES_PER_CHECKPOINT,
    ));
    let run = Run::new(&work);
    let results =
        tindra_interpreter::evaluate(op, operands, &Bindings::new(), largest_result, &run);
    let extra_used = extra.saturating_sub(work.0.into_inner());
    extra_left.set(extra_left.get() - extra_used);
    results.ok()
}

/// Stops a run after so many checkpoints.
struct WorkLimit(AtomicUsize);

impl Parallel for WorkLimit {
    fn threads(&self) -> usize {
        1
    }

    fn for_each(&self, pieces: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<()> {
        Serial.for_each(pieces, work)
    }

    fn checkpoint(&self) -> Result<()> {
        let left = self.0.load(Ordering::Relaxed).checked_sub(1);
        self.0.store(left.ok_or(Error::Stopped)?, Ordering::Relaxed);
        Ok(())
    }
}
