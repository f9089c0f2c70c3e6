//! A [`Dataflow`] reduced to what ordering and lifetimes need: who waits for whom, and who touches
//! which buffer.
//!
//! Views and parts are resolved to their *root*, the data that owns the bytes. Data with several
//! writers gets a *join* node, so that w writers and r readers cost w + r edges, not w × r. Nodes
//! below `steps` are steps; the rest are joins.

use crate::dataflow::Storage;
use crate::lists::Lists;
use crate::{DataId, Dataflow, Error, StepId};

/// A step's offer to write `result` in place over `operand`, whose root is `target`. It is granted
/// if the order makes that step the last user of `target`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Offer {
    pub result: usize,
    pub operand: usize,
    pub target: usize,
}

pub(crate) struct Dag {
    /// How many of the nodes are steps.
    pub steps: usize,
    /// By node, left to right, without repeats.
    pub predecessors: Lists<usize>,
    pub successors: Lists<usize>,
    /// By node: the roots that it reads or writes, without repeats.
    pub touches: Lists<usize>,
    /// By root: the nodes that touch it.
    pub users: Lists<usize>,
    /// By node: the results that it could write in place.
    pub offers: Lists<Offer>,
    /// By node: the nominal bytes of its results, and of its scratch.
    pub result_bytes: Vec<usize>,
    pub scratch_bytes: Vec<usize>,
    /// By node: it writes nothing, not even scratch.
    pub resultless: Vec<bool>,
    /// By data; `None` outside the arena.
    pub root: Vec<Option<usize>>,
    /// By root: its nominal size.
    pub bytes: Vec<usize>,
    /// By root: whether it must outlive the last step.
    pub kept: Vec<bool>,
}

impl Dag {
    pub fn new(flow: &Dataflow) -> Result<Self, Error> {
        if !flow.owns_all_ids() {
            return Err(Error::ForeignId);
        }
        let data_count = flow.storage.len();
        let bytes: Vec<usize> = (0..data_count)
            .map(|id| flow.nominal_bytes(DataId(id)))
            .collect();
        crate::pack::check_total(bytes.iter().copied())?;
        let root = roots(flow);

        // Who waits for whom.
        let writers = Lists::group(
            data_count,
            flow.writes.pairs().map(|(step, &id)| (id, step)),
        );
        let predecessors = predecessors(flow, &writers, &root)?;
        let node_count = predecessors.len();
        let reversed = predecessors.pairs().map(|(node, &before)| (before, node));
        let successors = Lists::group(node_count, reversed);

        // Who touches which root.
        let accesses = flow.reads.pairs().chain(flow.writes.pairs());
        let uses = accesses
            .map(|(step, &id)| (step, id))
            .chain(flow.scratch.iter().copied())
            .filter_map(|(step, id)| Some((step, root[id]?)));
        let touches = without_repeats(&Lists::group(node_count, uses), data_count);
        let users = Lists::group(
            data_count,
            touches.pairs().map(|(node, &root)| (root, node)),
        );
        let mut kept = vec![false; data_count];
        for root in flow.kept.iter().filter_map(|&id| root[id]) {
            kept[root] = true;
        }

        // How much each node writes.
        let mut result_bytes = vec![0usize; node_count];
        let mut scratch_bytes = vec![0; node_count];
        let mut resultless = vec![true; node_count];
        for (step, &id) in flow.writes.pairs() {
            if let Some(root) = root[id] {
                result_bytes[step] = result_bytes[step].saturating_add(bytes[root]);
            }
            resultless[step] = false;
        }
        for &(step, id) in &flow.scratch {
            scratch_bytes[step] += bytes[id];
            resultless[step] = false;
        }

        let offers = sound_offers(flow, &writers, &root, &kept);
        Ok(Self {
            steps: flow.reads.len(),
            predecessors,
            successors,
            touches,
            users,
            offers: Lists::group(node_count, offers.iter().copied()),
            result_bytes,
            scratch_bytes,
            resultless,
            root,
            bytes,
            kept,
        })
    }

    /// By node: how many nodes it waits for directly.
    pub fn in_degrees(&self) -> Vec<usize> {
        (0..self.nodes())
            .map(|node| self.predecessors[node].len())
            .collect()
    }

    pub fn nodes(&self) -> usize {
        self.predecessors.len()
    }

    /// Checks an order of steps, and puts each join into it as early as possible.
    pub fn with_joins(&self, order: &[StepId]) -> Result<Vec<usize>, Error> {
        const LISTED: usize = usize::MAX;
        // By node: how many of its predecessors are not listed yet, or else `LISTED`.
        let mut waiting = self.in_degrees();
        let mut nodes = Vec::with_capacity(self.nodes());
        for &step in order {
            if step.0 >= self.steps {
                return Err(Error::ForeignId);
            }
            if waiting[step.0] != 0 {
                return Err(Error::BadOrder(step));
            }
            waiting[step.0] = LISTED;

            // List the step, and then each join that this completes, directly or not.
            let mut next = nodes.len();
            nodes.push(step.0);
            while let Some(&node) = nodes.get(next) {
                next += 1;
                for &successor in &self.successors[node] {
                    waiting[successor] -= 1;
                    let is_join = successor >= self.steps;
                    if is_join && waiting[successor] == 0 {
                        nodes.push(successor);
                    }
                }
            }
        }
        if let Some(missing) = (0..self.steps).find(|&step| waiting[step] != LISTED) {
            return Err(Error::BadOrder(StepId(missing)));
        }
        Ok(nodes)
    }

    /// The offers of `node` that hold, where `dies` tells whether it is the last to use a root.
    /// Each result and each target is granted at most once, to the first offer that names it.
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
            // A single offer has no rival, and so need not allocate.
            if granted && offers.len() > 1 {
                taken.push(*offer);
            }
            granted
        })
    }
}

/// By data: the data that owns its bytes, or `None` outside the arena.
fn roots(flow: &Dataflow) -> Vec<Option<usize>> {
    let mut roots = Vec::with_capacity(flow.storage.len());
    for (id, storage) in flow.storage.iter().enumerate() {
        let root = match *storage {
            Storage::Owned { .. } => Some(id),
            Storage::External => None,
            Storage::View(base) | Storage::Slice(base) | Storage::Part(base) => roots[base],
        };
        roots.push(root);
    }
    roots
}

/// By node: the nodes that it waits for directly. This is where joins are made.
fn predecessors(
    flow: &Dataflow,
    writers: &Lists<usize>,
    root: &[Option<usize>],
) -> Result<Lists<usize>, Error> {
    let data_count = flow.storage.len();
    let whole_and_part = |id: usize| match flow.storage[id] {
        Storage::Part(whole) => Some((whole, id)),
        _ => None,
    };
    let parts = Lists::group(data_count, (0..data_count).filter_map(whole_and_part));
    let base_of = |id: usize| match flow.storage[id] {
        Storage::View(base) | Storage::Slice(base) => Some(base),
        _ => None,
    };

    // Find the node after which each piece of data is complete. That needs the answer for a whole's
    // parts, which were added after it, and for a view's base, which was added before it.
    let wholes = (0..data_count).rev().filter(|&id| base_of(id).is_none());
    let views = (0..data_count).filter(|&id| base_of(id).is_some());
    let mut completed_by: Vec<Option<usize>> = vec![None; data_count];
    let mut node_count = flow.reads.len();
    // Pairs of a node and its predecessor.
    let mut edges = Vec::new();
    let mut producers = Vec::new();
    for id in wholes.chain(views) {
        producers.clear();
        producers.extend(&writers[id]);
        producers.extend(parts[id].iter().filter_map(|&part| completed_by[part]));
        if let Some(base) = base_of(id) {
            match completed_by[base] {
                // A view of arena data that is never written is never complete.
                None if root[id].is_some() => continue,
                None => {}
                // A view without a writer is complete when its base is.
                Some(before) if producers.is_empty() => producers.push(before),
                // The writers of a view wait for its base.
                Some(before) => {
                    let others = producers.iter().filter(|&&step| step != before);
                    edges.extend(others.map(|&step| (step, before)));
                }
            }
        }
        if producers.len() > 1 {
            let join = node_count;
            node_count += 1;
            edges.extend(producers.iter().map(|&before| (join, before)));
            completed_by[id] = Some(join);
        } else {
            completed_by[id] = producers.first().copied();
        }
    }

    for &id in flow.reads.pairs().map(|(_, id)| id).chain(&flow.kept) {
        if root[id].is_some() && completed_by[id].is_none() {
            return Err(Error::NeverWritten(DataId(id)));
        }
    }

    // Operands come first, so that a depth-first walk takes them left to right.
    let operands = flow
        .reads
        .pairs()
        .filter_map(|(step, &id)| Some((step, completed_by[id]?)));
    let sequences = flow
        .sequences
        .iter()
        .map(|&(earlier, later)| (later, earlier));
    let all_edges = operands.chain(edges.iter().copied()).chain(sequences);
    Ok(without_repeats(
        &Lists::group(node_count, all_edges),
        node_count,
    ))
}

/// The caller's in-place offers that some order could grant, each with the step that makes it.
fn sound_offers(
    flow: &Dataflow,
    writers: &Lists<usize>,
    root: &[Option<usize>],
    kept: &[bool],
) -> Vec<(usize, Offer)> {
    let mut has_parts = vec![false; root.len()];
    // By data: whether it is all of its root, and not just a slice or a part.
    let mut covers_root = Vec::with_capacity(root.len());
    for &storage in &flow.storage {
        if let Storage::Part(whole) = storage {
            has_parts[whole] = true;
        }
        let covers = match storage {
            Storage::Owned { .. } => true,
            Storage::View(base) => covers_root[base],
            Storage::External | Storage::Slice(_) | Storage::Part(_) => false,
        };
        covers_root.push(covers);
    }

    let mut offers = Vec::new();
    for &(result, operand) in &flow.in_place {
        let &[step] = &writers[result] else { continue };
        let Some(target) = root[operand] else {
            continue;
        };
        let is_in_target = |&id: &usize| root[id] == Some(target);
        let reads_of_target = flow.reads[step].iter().copied().filter(is_in_target);
        let read_once = reads_of_target.eq([operand]);
        let also_written = flow.writes[step].iter().any(is_in_target);
        // The target is owned, so an equal result is owned too, and has the same nominal size.
        let same_size = flow.storage[result] == flow.storage[target] && covers_root[operand];
        if same_size && read_once && !also_written && !has_parts[result] && !kept[target] {
            offers.push((
                step,
                Offer {
                    result,
                    operand,
                    target,
                },
            ));
        }
    }
    offers
}

/// Keeps the first occurrence of each item in each list. Every item is below `bound`.
fn without_repeats(lists: &Lists<usize>, bound: usize) -> Lists<usize> {
    let mut last_seen_in = vec![usize::MAX; bound];
    let mut unique = Lists::default();
    for list in 0..lists.len() {
        let is_first = |&item: &usize| {
            let is_first = last_seen_in[item] != list;
            last_seen_in[item] = list;
            is_first
        };
        unique.push(lists[list].iter().copied().filter(is_first));
    }
    unique
}

/// Where each node stands in `order`, which lists them all.
pub(crate) fn positions(order: &[usize]) -> Vec<usize> {
    let mut positions = vec![0; order.len()];
    for (position, &node) in order.iter().enumerate() {
        positions[node] = position;
    }
    positions
}
