//! Joins steps that are faster as one.

use std::any::Any;
use std::collections::HashMap;

use tindra_backend::Step;
use tindra_ir::op::Padding;

use super::{Draft, DraftStep, Home};
use crate::kernels::Kernel;
use crate::kernels::conv::{Conv, Depthwise, FusedDepthwise};
use crate::kernels::matmul::Linear;
use crate::lower::view::{View, row_major};

impl DraftStep {
    fn kernel<K: Kernel>(&self) -> Option<&K> {
        (&*self.kernel as &dyn Any).downcast_ref()
    }
}

fn unboxed<K: Kernel>(kernel: Box<dyn Kernel>) -> K {
    *(kernel as Box<dyn Any>)
        .downcast()
        .expect("its type was looked at")
}

fn is_dense(view: &View) -> bool {
    let dense = View::dense(
        view.region,
        view.dtype,
        &view.shape,
        &row_major(view.rank()),
    );
    (0..view.rank()).all(|axis| view.shape[axis].is(1) || view.strides[axis] == dense.strides[axis])
}

/// Whether each pixel of its output comes from the same pixel of its input.
fn is_pointwise(conv: &Conv) -> bool {
    let window = &conv.stencil.window;
    let is_padded =
        matches!(&window.padding, Padding::Explicit(pads) if pads.iter().any(|&pad| pad != (0, 0)));
    conv.stencil.taps() == 1 && !is_padded && (0..3).all(|axis| window.stride(axis) == 1)
}

impl Draft {
    /// Makes each depthwise convolution a [`FusedDepthwise`] one, with those of its neighbours that nothing
    /// else needs.
    pub(super) fn join_around_depthwise(&mut self) {
        let users = self.users();
        let mut steps: Vec<Option<DraftStep>> = std::mem::take(&mut self.steps)
            .into_iter()
            .map(Some)
            .collect();
        for middle in 0..steps.len() {
            let Some(step) = steps[middle]
                .as_ref()
                .filter(|step| step.kernel::<Depthwise>().is_some())
            else {
                continue;
            };
            // The convolution that hands an image to this step or takes one from it, if no third
            // operand is that image.
            let neighbour = |view: &View| {
                let &[writer, reader] = users[self.regions[view.region.0].buffer].as_slice() else {
                    return None;
                };
                let (output, input) = (
                    steps[writer].as_ref()?.outputs.first()?,
                    steps[reader].as_ref()?.inputs.first()?,
                );
                let is_whole = |view: &View| self.is_whole_of_arena_buffer(view) && is_dense(view);
                let is_handed_over =
                    output.region == input.region && output.shape.last() == input.shape.last();
                let other = if writer == middle { reader } else { writer };
                let conv = steps[other].as_ref()?.kernel::<Conv>()?;
                let suits = conv.weights.groups == 1
                    && !conv.suits_winograd
                    && (other == writer || is_pointwise(conv));
                (is_handed_over && is_whole(output) && is_whole(input) && suits).then_some(other)
            };
            let parts = [
                neighbour(&step.inputs[0]),
                Some(middle),
                neighbour(&step.outputs[0]),
            ];
            if parts != [None, Some(middle), None] {
                let joined = self.banded(parts.map(|part| steps[part?].take()));
                steps[parts[2].unwrap_or(middle)] = Some(joined);
            }
        }
        self.steps = steps.into_iter().flatten().collect();
    }

    /// For each buffer, the step of each operand that lies in it, in order.
    fn users(&self) -> Vec<Vec<usize>> {
        let mut users = vec![Vec::new(); self.buffers.len()];
        for (index, step) in self.steps.iter().enumerate() {
            for view in step.inputs.iter().chain(&step.outputs) {
                users[self.regions[view.region.0].buffer].push(index);
            }
        }
        users
    }

    fn banded(&mut self, parts: [Option<DraftStep>; 3]) -> DraftStep {
        let present = || parts.iter().flatten();
        let operators: Vec<&str> = present().map(|part| part.step.operator()).collect();
        let label = present()
            .next()
            .expect("the middle one is there")
            .step
            .label();
        let step = Step::new(&operators.join("+"), label);

        let mut views = Vec::new();
        let mut operands = [const { Vec::new() }; 3];
        for (numbers, part) in operands.iter_mut().zip(&parts) {
            let first = views.len();
            views.extend(
                part.iter()
                    .flat_map(|part| part.inputs.iter().chain(&part.outputs))
                    .cloned(),
            );
            numbers.extend(first..views.len());
        }
        present()
            .skip(1)
            .for_each(|part| self.rehome(&part.inputs[0], Home::Kernel));
        let outputs = views.split_off(views.len() - 1);

        let [before, depthwise, after] = parts.map(|part| part.map(|part| part.kernel));
        let depthwise = unboxed(depthwise.expect("the middle one is there"));
        let kernel = FusedDepthwise {
            before: before.map(unboxed),
            depthwise,
            after: after.map(unboxed),
            operands,
        };
        DraftStep {
            step,
            kernel: Box::new(kernel),
            inputs: views,
            outputs,
            overwritable: Vec::new(),
        }
    }

    /// Makes products of the same rows one step, where all else that they read is constant.
    pub(super) fn join_projections(&mut self) {
        // For each region, the latest product that reads it.
        let mut open = HashMap::<usize, usize>::new();
        for step in std::mem::take(&mut self.steps) {
            let is_constant = |view: &View| matches!(self.buffer_of(view).home, Home::Constant(_));
            if step.kernel::<Linear>().is_none() || !step.inputs[1..].iter().all(is_constant) {
                self.steps.push(step);
                continue;
            }
            let region = step.inputs[0].region.0;
            match open.get(&region).map(|&index| &mut self.steps[index]) {
                Some(first)
                    if first.inputs[0] == step.inputs[0]
                        && first.outputs.len() < Linear::MAX_PARTS =>
                {
                    add_projection(first, step);
                }
                _ => {
                    open.insert(region, self.steps.len());
                    self.steps.push(step);
                }
            }
        }
    }
}

fn add_projection(first: &mut DraftStep, next: DraftStep) {
    let linear: &mut Linear = (&mut *first.kernel as &mut dyn Any)
        .downcast_mut()
        .expect("its type was looked at");
    linear.parts.extend(unboxed::<Linear>(next.kernel).parts);
    first.step = Step::new(
        &format!("{}|{}", first.step.operator(), next.step.operator()),
        first.step.label(),
    );
    first.inputs.extend(next.inputs.into_iter().skip(1));
    first.outputs.extend(next.outputs);
    first.overwritable.clear();
}
