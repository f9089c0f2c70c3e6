//! What is decided once (order, sharing, lifetimes), and what is decided for each set of sizes
//! (offsets).

use std::ops::Range;

use crate::dag::{Dag, positions};
use crate::horizon::horizons;
use crate::pack::{Buffer, Lifetimes, Workspace};
use crate::{DataId, Dataflow, Error, StepId};

/// Each of the [`Offsets`] is a multiple of this, and so is the arena's size.
pub const ALIGNMENT: usize = 64;

/// The order of a [`Dataflow`]'s steps, which data shares a buffer, and when each buffer lives.
#[derive(Clone, Debug)]
pub struct Layout {
    order: Vec<StepId>,
    concurrent: bool,
    /// By data: the buffer that holds it.
    buffer_of: Vec<Option<usize>>,
    /// By data: the operand that it is written over.
    overwritten: Vec<Option<DataId>>,
    /// The data whose sizes are asked for, each with its buffer.
    owners: Vec<(DataId, usize)>,
    lifetimes: Lifetimes,
}

/// The offsets for one set of sizes. Reuse it: once it has been bound, binding it again allocates
/// nothing.
#[derive(Clone, Debug, Default)]
pub struct Offsets {
    workspace: Workspace,
    /// By data: the offset of its buffer.
    by_data: Vec<Option<usize>>,
}

impl Dataflow {
    /// Resolves sharing and lifetimes for steps that run one at a time, in `order`. Fails if that
    /// is no order of these steps, or for what [`order`](Self::order) refuses.
    pub fn layout(&self, order: &[StepId]) -> Result<Layout, Error> {
        Layout::new(self, order, false)
    }

    /// Resolves sharing and lifetimes for steps that may each start as soon as all that they wait
    /// for has finished. `order` only guides the packing. [`sequence`](Self::sequence) trades
    /// overlap for memory. Fails as [`layout`](Self::layout) does.
    pub fn concurrent_layout(&self, order: &[StepId]) -> Result<Layout, Error> {
        Layout::new(self, order, true)
    }
}

impl Layout {
    fn new(flow: &Dataflow, order: &[StepId], concurrent: bool) -> Result<Self, Error> {
        let dag = Dag::new(flow)?;
        let nodes = dag.with_joins(order)?;
        let positions = positions(&nodes);
        // By position: the last position that may start while the node there is still running.
        let horizons = if concurrent {
            horizons(&dag, &nodes)
        } else {
            (0..nodes.len()).collect()
        };
        // By position among the nodes: how many steps stand up to and including it.
        let mut steps_through = Vec::with_capacity(nodes.len());
        let mut steps = 0;
        for &node in &nodes {
            if node < dag.steps {
                steps += 1;
            }
            steps_through.push(steps);
        }

        // Walk the steps. Each root gets a buffer at its first use, and every use prolongs that
        // buffer's span.
        let mut buffer_of: Vec<Option<usize>> = vec![None; dag.root.len()];
        let mut overwritten = vec![None; dag.root.len()];
        let mut spans: Vec<Range<usize>> = Vec::new();
        let mut owners = Vec::new();
        // By root: how many of its users have yet to come.
        let mut users_left: Vec<usize> = (0..dag.root.len())
            .map(|root| dag.users[root].len())
            .collect();
        // By root: the latest horizon of its users so far, other than the first.
        let mut read_until = vec![None; dag.root.len()];
        for step in order.iter().map(|step| step.0) {
            let position = positions[step];
            // A step may overwrite a root only if no other user is to come, or may still be
            // running.
            let dies = |root: usize| users_left[root] == 1 && read_until[root] < Some(position);
            for offer in dag.granted(step, dies) {
                buffer_of[offer.result] = buffer_of[offer.target];
                overwritten[offer.result] = Some(DataId(offer.operand));
            }
            for &root in &dag.touches[step] {
                let buffer = *buffer_of[root].get_or_insert_with(|| {
                    let start = steps_through[position] - 1;
                    spans.push(start..start);
                    spans.len() - 1
                });
                let is_first_use = users_left[root] == dag.users[root].len();
                if is_first_use {
                    owners.push((DataId(root), buffer));
                } else {
                    read_until[root] = read_until[root].max(Some(horizons[position]));
                }
                users_left[root] -= 1;
                let end = if dag.kept[root] {
                    order.len()
                } else {
                    steps_through[horizons[position]]
                };
                spans[buffer].end = spans[buffer].end.max(end);
            }
        }

        // Prepare the packing for sizes like the nominal ones.
        let mut nominal = vec![0; spans.len()];
        for &(data, buffer) in &owners {
            nominal[buffer] = dag.bytes[data.0];
        }
        let mut lifetimes = Lifetimes::new(spans);
        lifetimes.tune(&nominal, ALIGNMENT);

        // Views and parts lie in the buffer of their root.
        let buffer_of = dag.root.iter().map(|root| buffer_of[(*root)?]).collect();
        Ok(Self {
            order: order.to_vec(),
            concurrent,
            buffer_of,
            overwritten,
            owners,
            lifetimes,
        })
    }

    /// The steps, in the order that the layout was made for.
    pub fn order(&self) -> &[StepId] {
        &self.order
    }

    /// Whether it came from [`Dataflow::concurrent_layout`].
    pub fn is_concurrent(&self) -> bool {
        self.concurrent
    }

    /// The operand that `result` is written over, if an offer of [`Dataflow::allow_in_place`] was
    /// granted.
    pub fn overwritten_by(&self, result: DataId) -> Option<DataId> {
        *self.overwritten.get(result.0)?
    }

    /// The index among [`buffers`](Self::buffers) of the one that holds `data`; `None` if it is
    /// external or unused.
    pub fn buffer_of(&self, data: DataId) -> Option<usize> {
        *self.buffer_of.get(data.0)?
    }

    /// Computes offsets for real sizes. `bytes` is asked once for each [`data`](Dataflow::data) and
    /// [`scratch`](Dataflow::scratch) in use. The result depends on those sizes alone, not on
    /// earlier bindings. Fails if they are too large to address.
    pub fn bind(
        &self,
        mut bytes: impl FnMut(DataId) -> usize,
        offsets: &mut Offsets,
    ) -> Result<(), Error> {
        offsets.by_data.clear();
        let sizes = offsets.workspace.reset(self.lifetimes.spans().len());
        for &(data, buffer) in &self.owners {
            sizes[buffer] = sizes[buffer].max(bytes(data));
        }
        offsets.workspace.place(&self.lifetimes, ALIGNMENT)?;
        let packed = offsets.workspace.offsets();
        let offset_of = |buffer: &Option<usize>| buffer.map(|buffer| packed[buffer]);
        offsets.by_data.extend(self.buffer_of.iter().map(offset_of));
        Ok(())
    }

    /// Each buffer with its offset under `offsets`. Lifetimes count positions in the order; sizes
    /// include padding.
    pub fn buffers<'a>(
        &'a self,
        offsets: &'a Offsets,
    ) -> impl ExactSizeIterator<Item = (Buffer, usize)> + 'a {
        let workspace = &offsets.workspace;
        let placed = workspace.sizes().iter().zip(workspace.offsets());
        let buffers = self.lifetimes.spans().iter().zip(placed);
        buffers.map(|(span, (&bytes, &offset))| {
            let lifetime = span.start as u64..span.end as u64;
            (Buffer::new(lifetime, bytes), offset)
        })
    }
}

impl Offsets {
    /// No offsets yet, for [`Layout::bind`] to fill.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where the buffer that holds `data` starts; `None` if it is external or unused. For a view, a
    /// slice or a part, this is the start of the outermost buffer.
    pub fn offset(&self, data: DataId) -> Option<usize> {
        *self.by_data.get(data.0)?
    }

    /// The size of the arena.
    pub fn arena_bytes(&self) -> usize {
        self.workspace.arena_bytes()
    }

    /// The most bytes live at once, padding included. No arena can be smaller.
    pub fn peak_live_bytes(&self) -> usize {
        self.workspace.lower_bound()
    }
}
