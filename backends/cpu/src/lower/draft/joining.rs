//! Joins steps that are faster as one.

use std::any::Any;
use std::collections::HashMap;

use tindra_backend::Step;
use tindra_ir::op::Padding;

use super::{Backing, Draft, DraftStep};
use crate::kernels::Kernel;
use crate::kernels::blocked::BlockedLinear;
use crate::kernels::conv::{Conv, Depthwise, FusedDepthwise};
use crate::kernels::matmul::Linear;
use crate::lower::view::{View, row_major};

impl DraftStep {
    /// The step's kernel, if it is of type `K`.
    fn kernel<K: Kernel>(&self) -> Option<&K> {
        (&*self.kernel as &dyn Any).downcast_ref()
    }

    /// The step's kernel, which must be of type `K`.
    fn into_kernel<K: Kernel>(self) -> K {
        *(self.kernel as Box<dyn Any>)
            .downcast()
            .expect("its type was checked")
    }
}

/// Whether a view is row-major, without gaps.
fn is_dense(view: &View) -> bool {
    let dense = View::dense(
        view.region,
        view.dtype,
        &view.shape,
        &row_major(view.rank()),
    );
    view.has_strides(&dense.strides)
}

/// Whether each pixel of a convolution's output comes from the same pixel of its input.
fn is_pointwise(conv: &Conv) -> bool {
    let window = &conv.stencil.window;
    let is_padded =
        matches!(&window.padding, Padding::Explicit(pads) if pads.iter().any(|&pad| pad != (0, 0)));
    let is_strided = (0..3).any(|axis| window.stride(axis) != 1);
    conv.stencil.taps() == 1 && !is_padded && !is_strided
}

/// The step's kernel, if it is a convolution that can work on a band of rows at a time.
fn bandable_conv(step: &Option<DraftStep>) -> Option<&Conv> {
    let conv = step.as_ref()?.kernel::<Conv>()?;
    (conv.weights.groups == 1 && !conv.suits_winograd).then_some(conv)
}

impl Draft {
    /// Joins each depthwise convolution with the convolution before it, the pointwise one after it,
    /// or both, into a [`FusedDepthwise`] step. The images between them then need never be whole.
    pub(super) fn join_around_depthwise(&mut self) {
        let users = self.users();
        let mut steps = self.take_steps();
        for middle in 0..steps.len() {
            let Some(step) = &steps[middle] else { continue };
            if step.kernel::<Depthwise>().is_none() {
                continue;
            }
            let neighbour = |image| self.neighbour_through(image, middle, &steps, &users);
            let before = neighbour(&step.inputs[0])
                .filter(|&writer| bandable_conv(&steps[writer]).is_some());
            let after = neighbour(&step.outputs[0])
                .filter(|&reader| bandable_conv(&steps[reader]).is_some_and(is_pointwise));
            if before.is_none() && after.is_none() {
                continue;
            }

            // The joined step stands where its last part stood, when all of its inputs exist.
            let parts = [before, Some(middle), after].map(|part| steps[part?].take());
            steps[after.unwrap_or(middle)] = Some(self.fused_depthwise_step(parts));
        }
        self.steps = steps.into_iter().flatten().collect();
    }

    /// The step at the other end of `image` from step number `own`: its writer if `own` reads it,
    /// and its reader if `own` writes it. `users` is from [`Self::users`].
    ///
    /// The image must be the writer's first output and the reader's first input. Both must see its
    /// whole buffer as dense, with the same channels, and no third operand may lie in that buffer.
    fn neighbour_through(
        &self,
        image: &View,
        own: usize,
        steps: &[Option<DraftStep>],
        users: &[Vec<usize>],
    ) -> Option<usize> {
        let &[writer, reader] = users[self.buffer_index(image)].as_slice() else {
            return None;
        };
        let written = steps[writer].as_ref()?.outputs.first()?;
        let read = steps[reader].as_ref()?.inputs.first()?;
        let has_same_channels = written.shape.last() == read.shape.last();
        let is_whole = |view: &View| self.is_whole_of_arena_buffer(view) && is_dense(view);
        let is_handed_over = written.region == read.region
            && has_same_channels
            && is_whole(written)
            && is_whole(read);
        let other = if writer == own { reader } else { writer };
        is_handed_over.then_some(other)
    }

    /// For each buffer, the step of each operand that lies in it, in order.
    pub(super) fn users(&self) -> Vec<Vec<usize>> {
        let mut users = vec![Vec::new(); self.buffers.len()];
        for (index, step) in self.steps.iter().enumerate() {
            for view in step.operands() {
                users[self.buffer_index(view)].push(index);
            }
        }
        users
    }

    /// One step for `[before, depthwise, after]`, of which the first or the last may be absent.
    fn fused_depthwise_step(&mut self, parts: [Option<DraftStep>; 3]) -> DraftStep {
        let present: Vec<&DraftStep> = parts.iter().flatten().collect();
        let operators: Vec<&str> = present.iter().map(|part| part.step.operator()).collect();
        let step = Step::new(&operators.join("+"), present[0].step.label());

        // The images between the parts leave the arena.
        for part in &present[1..] {
            self.set_backing(&part.inputs[0], Backing::Kernel);
        }

        // The step has the operands of all parts, and the kernel knows each part's by their
        // indices. Only the very last is an output.
        let mut inputs = Vec::new();
        let mut operands = [const { Vec::new() }; 3];
        for (indices, part) in operands.iter_mut().zip(&parts) {
            let Some(part) = part else { continue };
            let first = inputs.len();
            inputs.extend(part.operands().cloned());
            indices.extend(first..inputs.len());
        }
        let outputs = inputs.split_off(inputs.len() - 1);

        let [before, depthwise, after] = parts;
        let kernel = FusedDepthwise {
            before: before.map(DraftStep::into_kernel),
            depthwise: depthwise.expect("the middle part is there").into_kernel(),
            after: after.map(DraftStep::into_kernel),
            operands,
        };
        DraftStep::new(step, Box::new(kernel), inputs, outputs)
    }

    /// Joins projections of the same input, such as attention's Q, K and V, into one step.
    pub(super) fn join_projections(&mut self) {
        // For each region, the index of the latest projection that reads it.
        let mut latest_reader = HashMap::<usize, usize>::new();
        for step in std::mem::take(&mut self.steps) {
            if !self.is_projection(&step) {
                self.steps.push(step);
                continue;
            }
            let region = step.inputs[0].region.0;
            if let Some(&index) = latest_reader.get(&region) {
                let earlier = &mut self.steps[index];
                let has_room = earlier.outputs.len() < Linear::MAX_PARTS;
                if has_room && earlier.inputs[0] == step.inputs[0] && are_alike(earlier, &step) {
                    add_projection(earlier, step);
                    continue;
                }
            }
            latest_reader.insert(region, self.steps.len());
            self.steps.push(step);
        }
    }

    /// Whether a step is a GEMM that reads only constants besides its first input. It can run as
    /// soon as that input exists.
    fn is_projection(&self, step: &DraftStep) -> bool {
        let is_constant =
            |view: &View| matches!(self.buffer_of(view).backing, Backing::Constant(_));
        let is_gemm = step.kernel::<Linear>().is_some() || step.kernel::<BlockedLinear>().is_some();
        is_gemm && step.inputs[1..].iter().all(is_constant)
    }
}

/// Whether one kernel can compute both of two projections.
fn are_alike(a: &DraftStep, b: &DraftStep) -> bool {
    match (a.kernel::<BlockedLinear>(), b.kernel::<BlockedLinear>()) {
        (Some(a), Some(b)) => a.can_join(b),
        (a, b) => a.is_none() && b.is_none(),
    }
}

/// Makes `joined` compute `next` too. Both are projections of the same first input.
fn add_projection(joined: &mut DraftStep, mut next: DraftStep) {
    let operators = format!("{}|{}", joined.step.operator(), next.step.operator());
    joined.step = Step::new(&operators, joined.step.label());
    joined.inputs.extend(next.inputs.drain(1..));
    joined.outputs.append(&mut next.outputs);
    joined.overwritable.clear();

    let kernel: &mut dyn Any = &mut *joined.kernel;
    if let Some(blocked) = kernel.downcast_mut::<BlockedLinear>() {
        return blocked
            .parts
            .extend(next.into_kernel::<BlockedLinear>().parts);
    }
    let linear: &mut Linear = kernel.downcast_mut().expect("its type was checked");
    linear.parts.extend(next.into_kernel::<Linear>().parts);
}
