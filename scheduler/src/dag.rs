//! A [`Dataflow`] reduced to what ordering and lifetimes need: who waits for whom, and who touches
//! which buffer.
//!
//! Views and parts are resolved to their *root*, the data that owns the bytes. Data with several
//! writers gets a *join* node, so that w writers and r readers cost w + r edges, not w × r. Nodes
//! below `steps` are steps; the rest are joins.

use crate::dataflow::Kind;
use crate::lists::Lists;
use crate::{DataId, Dataflow, Error, StepId};

/// A step's offer to write `result` over `operand`, whose root is `target`, that only timing can
/// still rule out.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Offer {
    pub result: usize,
    pub operand: usize,
    pub target: usize,
}

pub(crate) struct Dag {
    pub steps: usize,
    /// By node, left to right, without repeats.
    pub predecessors: Lists<usize>,
    pub successors: Lists<usize>,
    /// By node: the roots that it reads or writes, without repeats.
    pub touches: Lists<usize>,
    /// By root: the nodes that touch it.
    pub users: Lists<usize>,
    /// By node.
    pub offers: Lists<Offer>,
    /// By node: the nominal bytes of its results, and of its scratch.
    pub result_bytes: Vec<usize>,
    pub scratch_bytes: Vec<usize>,
    /// By node: it writes nothing, not even scratch.
    pub resultless: Vec<bool>,
    /// By data; `None` outside the arena.
    pub root: Vec<Option<usize>>,
    /// By root.
    pub bytes: Vec<usize>,
    pub kept: Vec<bool>,
}

impl Dag {
    pub fn new(flow: &Dataflow) -> Result<Self, Error> {
        if !flow.owns_all_ids() {
            return Err(Error::ForeignId);
        }
        let (steps, data) = (flow.reads.len(), flow.kinds.len());
        let bytes: Vec<usize> = (0..data).map(|id| flow.nominal_bytes(DataId(id))).collect();
        crate::pack::check_total(bytes.iter().copied())?;
        let mut root: Vec<Option<usize>> = Vec::with_capacity(data);
        for (id, kind) in flow.kinds.iter().enumerate() {
            root.push(match *kind {
                Kind::Owned { .. } => Some(id),
                Kind::External => None,
                Kind::View(base) | Kind::Slice(base) | Kind::Part(base) => root[base],
            });
        }
        let writers = Lists::group(data, flow.writes.pairs().map(|(step, &id)| (id, step)));
        let predecessors = predecessors(flow, &writers, &root)?;
        let nodes = predecessors.len();

        let uses = flow
            .reads
            .pairs()
            .chain(flow.writes.pairs())
            .map(|(step, &id)| (step, id));
        let uses = uses
            .chain(flow.scratch.iter().copied())
            .filter_map(|(step, id)| Some((step, root[id]?)));
        let touches = without_repeats(&Lists::group(nodes, uses), data);

        let mut kept = vec![false; data];
        flow.kept
            .iter()
            .filter_map(|&id| root[id])
            .for_each(|root| kept[root] = true);
        let (mut result_bytes, mut scratch_bytes) = (vec![0usize; nodes], vec![0; nodes]);
        let mut resultless = vec![true; nodes];
        for (step, &id) in flow.writes.pairs() {
            result_bytes[step] =
                result_bytes[step].saturating_add(root[id].map_or(0, |root| bytes[root]));
            resultless[step] = false;
        }
        for &(step, id) in &flow.scratch {
            scratch_bytes[step] += bytes[id];
            resultless[step] = false;
        }
        let offers = offers(flow, &writers, &root, &kept);
        Ok(Self {
            steps,
            successors: Lists::group(
                nodes,
                predecessors.pairs().map(|(node, &before)| (before, node)),
            ),
            users: Lists::group(data, touches.pairs().map(|(node, &root)| (root, node))),
            offers: Lists::group(nodes, offers.iter().copied()),
            predecessors,
            touches,
            result_bytes,
            scratch_bytes,
            resultless,
            root,
            bytes,
            kept,
        })
    }

    pub fn nodes(&self) -> usize {
        self.predecessors.len()
    }

    /// Checks an order of steps, and puts each join into it as early as possible.
    pub fn with_joins(&self, order: &[StepId]) -> Result<Vec<usize>, Error> {
        const LISTED: usize = usize::MAX;
        let mut waiting: Vec<usize> = (0..self.nodes())
            .map(|node| self.predecessors[node].len())
            .collect();
        let mut nodes = Vec::with_capacity(self.nodes());
        for &step in order {
            if step.0 >= self.steps {
                return Err(Error::ForeignId);
            }
            if std::mem::replace(&mut waiting[step.0], LISTED) != 0 {
                return Err(Error::BadOrder(step));
            }
            let mut next = nodes.len();
            nodes.push(step.0);
            while let Some(&node) = nodes.get(next) {
                next += 1;
                for &successor in &self.successors[node] {
                    waiting[successor] -= 1;
                    if waiting[successor] == 0 && successor >= self.steps {
                        nodes.push(successor);
                    }
                }
            }
        }
        match waiting[..self.steps]
            .iter()
            .position(|&count| count != LISTED)
        {
            Some(missing) => Err(Error::BadOrder(StepId(missing))),
            None => Ok(nodes),
        }
    }

    /// The offers of `node` that hold, given which roots it is the last to use.
    pub fn granted<'a>(
        &'a self,
        node: usize,
        dies: impl Fn(usize) -> bool + 'a,
    ) -> impl Iterator<Item = Offer> + 'a {
        let mut taken: Vec<Offer> = Vec::new();
        let offers = &self.offers[node];
        offers.iter().copied().filter(move |offer| {
            let free = !taken
                .iter()
                .any(|other| other.result == offer.result || other.target == offer.target);
            let granted = free && dies(offer.target);
            if granted && offers.len() > 1 {
                taken.push(*offer);
            }
            granted
        })
    }
}

fn predecessors(
    flow: &Dataflow,
    writers: &Lists<usize>,
    root: &[Option<usize>],
) -> Result<Lists<usize>, Error> {
    let data = flow.kinds.len();
    let parts = flow
        .kinds
        .iter()
        .enumerate()
        .filter_map(|(id, kind)| match *kind {
            Kind::Part(whole) => Some((whole, id)),
            _ => None,
        });
    let parts = Lists::group(data, parts);
    let viewed = |id: usize| match flow.kinds[id] {
        Kind::View(base) | Kind::Slice(base) => Some(base),
        _ => None,
    };
    // The node after which each piece of data is complete. A whole follows its parts, and a view
    // its base.
    let mut source: Vec<Option<usize>> = vec![None; data];
    let mut nodes = flow.reads.len();
    let (mut edges, mut sources) = (Vec::new(), Vec::new());
    let wholes = (0..data).rev().filter(|&id| viewed(id).is_none());
    for id in wholes.chain((0..data).filter(|&id| viewed(id).is_some())) {
        sources.clear();
        sources.extend(
            writers[id]
                .iter()
                .copied()
                .chain(parts[id].iter().filter_map(|&part| source[part])),
        );
        if let Some(base) = viewed(id) {
            match source[base] {
                None if root[id].is_some() => continue,
                None => {}
                Some(before) if sources.is_empty() => sources.push(before),
                Some(before) => edges.extend(
                    sources
                        .iter()
                        .filter(|&&step| step != before)
                        .map(|&step| (step, before)),
                ),
            }
        }
        source[id] = sources.first().copied();
        if sources.len() > 1 {
            edges.extend(sources.iter().map(|&before| (nodes, before)));
            source[id] = Some(nodes);
            nodes += 1;
        }
    }
    let mut needed = flow.reads.pairs().map(|(_, id)| id).chain(&flow.kept);
    if let Some(&id) = needed.find(|&&id| source[id].is_none() && root[id].is_some()) {
        return Err(Error::NeverWritten(DataId(id)));
    }
    let operands = flow
        .reads
        .pairs()
        .filter_map(|(step, &id)| Some((step, source[id]?)));
    let sequences = flow
        .sequences
        .iter()
        .map(|&(earlier, later)| (later, earlier));
    Ok(without_repeats(
        &Lists::group(
            nodes,
            operands.chain(edges.iter().copied()).chain(sequences),
        ),
        nodes,
    ))
}

fn offers(
    flow: &Dataflow,
    writers: &Lists<usize>,
    root: &[Option<usize>],
    kept: &[bool],
) -> Vec<(usize, Offer)> {
    let mut has_parts = vec![false; root.len()];
    let mut covers_root = Vec::with_capacity(root.len());
    for kind in &flow.kinds {
        if let Kind::Part(whole) = *kind {
            has_parts[whole] = true;
        }
        covers_root.push(match *kind {
            Kind::View(base) => covers_root[base],
            kind => matches!(kind, Kind::Owned { .. }),
        });
    }
    let sound = |&(result, operand): &(usize, usize)| {
        let (&[step], Some(target)) = (&writers[result], root[operand]) else {
            return None;
        };
        let mut operands = flow.reads[step]
            .iter()
            .filter(|&&id| root[id] == Some(target));
        let read_once = operands.next() == Some(&operand) && operands.next().is_none();
        let written = flow.writes[step].iter().any(|&id| root[id] == Some(target));
        let alike =
            flow.kinds[result] == flow.kinds[target] && covers_root[operand] && !has_parts[result];
        (alike && read_once && !written && !kept[target]).then_some((
            step,
            Offer {
                result,
                operand,
                target,
            },
        ))
    };
    flow.in_place.iter().filter_map(sound).collect()
}

fn without_repeats(lists: &Lists<usize>, bound: usize) -> Lists<usize> {
    let mut seen_in = vec![usize::MAX; bound];
    let mut unique = Lists::default();
    for list in 0..lists.len() {
        unique.push(
            lists[list]
                .iter()
                .copied()
                .filter(|&item| std::mem::replace(&mut seen_in[item], list) != list),
        );
    }
    unique
}

/// Where each node stands in `order`, which lists them all.
pub(crate) fn positions(order: &[usize]) -> Vec<usize> {
    let mut positions = vec![0; order.len()];
    order
        .iter()
        .enumerate()
        .for_each(|(position, &node)| positions[node] = position);
    positions
}
