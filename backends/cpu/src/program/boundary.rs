//! The nodes between segments, which run on tensors in the heap.

use std::sync::Arc;

use tindra_backend::{Result, Step};
use tindra_interpreter::shared::{evaluate_owned, run_control};
use tindra_ir::{Op, Type, Value};

use super::runner::CpuRunner;
use super::{CpuProgram, Source};
use crate::kernels::direct::{self, DirectCall};
use crate::lower::{Template, VariantKey};

/// How many variants of a template one runner keeps the working memory of.
const KEPT_VARIANTS: usize = 4;

/// Work on the values in some registers. Its results give sizes to their symbols.
pub struct Boundary {
    pub work: Work,
    pub operands: Vec<Source>,
    pub results: Vec<(usize, Type)>,
    pub step: Step,
}

pub enum Work {
    /// The interpreter's code runs the operator.
    Interpreted(Op),
    /// A [direct] kernel runs it.
    Direct(Op),
    /// An `If` or a `Loop`, with its nested graphs compiled.
    Control(Op, Vec<Arc<CpuProgram>>),
    /// Nodes that are compiled once a request has given what was unknown about their operands.
    Deferred(Box<Template>),
}

/// What one runner keeps for a boundary.
#[derive(Default)]
pub struct BoundaryState {
    /// For the nested graphs.
    bodies: Vec<CpuRunner>,
    /// For the variants of a template that were used last, from the oldest on.
    variants: Vec<(VariantKey, CpuRunner)>,
}

impl BoundaryState {
    pub fn new(boundary: &Boundary) -> Self {
        let bodies = boundary.bodies().iter().cloned().map(CpuRunner::new);
        Self {
            bodies: bodies.collect(),
            variants: Vec::new(),
        }
    }

    pub fn runners(&mut self) -> impl Iterator<Item = &mut CpuRunner> {
        let variants = self.variants.iter_mut().map(|(_, runner)| runner);
        self.bodies.iter_mut().chain(variants)
    }

    pub fn falls_back(&mut self) -> bool {
        self.runners().any(CpuRunner::falls_back)
    }

    /// The runner of the template's variant for these operands.
    fn variant(
        &mut self,
        template: &Template,
        operands: &[Value],
        direct: &DirectCall<'_>,
    ) -> Result<&mut CpuRunner> {
        let fits = |(key, _): &(VariantKey, CpuRunner)| template.fits(key, operands);
        if let Some(index) = self.variants.iter().position(fits) {
            return Ok(&mut self.variants[index].1);
        }
        if self.variants.len() == KEPT_VARIANTS {
            self.variants.remove(0);
        }
        let (key, program) = template.variant(operands, direct.cx.run.parallel())?;
        self.variants.push((key, CpuRunner::new(program)));
        Ok(&mut self.variants.last_mut().expect("it was just added").1)
    }
}

impl Boundary {
    pub fn bodies(&self) -> &[Arc<CpuProgram>] {
        match &self.work {
            Work::Control(_, bodies) => bodies,
            _ => &[],
        }
    }

    /// Computes the results. It may take the operands.
    pub fn run(
        &self,
        state: &mut BoundaryState,
        operands: &mut [Value],
        direct: &DirectCall<'_>,
    ) -> Result<Vec<Value>> {
        let cx = direct.cx;
        match &self.work {
            Work::Interpreted(op) => evaluate_owned(cx, op, operands, direct.call.sizes),
            Work::Direct(op) => direct::run(direct, op, operands),
            Work::Control(op, _) => run_control(cx, op, operands, &mut |body, taken, results| {
                state.bodies[body].run_nested(cx, taken, results)
            }),
            Work::Deferred(template) => {
                let mut results = vec![Value::None; self.results.len()];
                let runner = state.variant(template, operands, direct)?;
                runner.run_nested(cx, operands, &mut results)?;
                Ok(results)
            }
        }
    }
}
