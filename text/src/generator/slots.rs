//! Which tokens each cache holds, and whose it is.
//!
//! A *slot* is one stream of the model's [`State`]. One without an owner is kept while there is
//! room, for a later prompt that starts alike.

use std::cmp::Reverse;

use tindra::State;
use tindra::ir::Caches;

use super::bounds::MOST_UNOWNED;
use super::engine::StreamId;
use crate::Result;

pub(super) struct Slots {
    caches: Caches,
    state: State,
    /// In the order of the state's streams, which is that of their last use, the latest first.
    slots: Vec<Slot>,
}

struct Slot {
    tokens: Vec<u32>,
    owner: Option<StreamId>,
}

impl Slots {
    pub(super) fn new(caches: &Caches) -> Self {
        Self {
            caches: caches.clone(),
            state: State::for_caches(caches),
            slots: Vec::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.slots
            .iter()
            .map(|slot| self.caches.bytes(slot.tokens.len()))
            .sum()
    }

    fn position(&self, owner: StreamId) -> Option<usize> {
        self.slots.iter().position(|slot| slot.owner == Some(owner))
    }

    /// How many of a stream's tokens are cached, if it has a slot.
    pub(super) fn length(&self, owner: StreamId) -> Option<usize> {
        Some(self.slots[self.position(owner)?].tokens.len())
    }

    /// Takes their slots from all owners but these.
    pub(super) fn keep_owners(&mut self, owners: &[StreamId]) {
        for slot in &mut self.slots {
            slot.owner.take_if(|owner| !owners.contains(owner));
        }
    }

    /// Gives a stream a slot that has as many of these tokens as any has, and returns how many.
    pub(super) fn assign(&mut self, owner: StreamId, tokens: &[u32]) -> Result<usize> {
        let usable = |slot: &Slot| {
            let common = slot
                .tokens
                .iter()
                .zip(tokens)
                .take_while(|(a, b)| a == b)
                .count();
            let can_cut = common == slot.tokens.len() || self.caches.can_truncate();
            if can_cut { common } else { 0 }
        };
        let matches = self.slots.iter().map(usable).enumerate();
        let best =
            matches.max_by_key(|&(index, common)| (common, Reverse(self.slots[index].owner)));
        let (source, common) = best.unwrap_or_default();

        // A slot that would lose most of its tokens is copied, since its conversation may go on.
        let can_take = |slot: &Slot| slot.owner.is_none() && 2 * common >= slot.tokens.len();
        let index = if self.slots.get(source).is_some_and(can_take) {
            source
        } else {
            let old = (0..self.slots.len()).map(Some);
            self.state
                .arrange(old.chain([(common > 0).then_some(source)]))?;
            self.slots.push(Slot {
                tokens: Vec::new(),
                owner: None,
            });
            self.slots.len() - 1
        };
        self.state.truncate(index, common)?;
        self.slots[index] = Slot {
            tokens: tokens[..common].to_vec(),
            owner: Some(owner),
        };
        Ok(common)
    }

    /// The state for a step of these streams. Slots without an owner keep at most `spare` bytes.
    pub(super) fn state_for(&mut self, members: &[StreamId], mut spare: usize) -> Result<State> {
        let mut order: Vec<usize> = members.iter().filter_map(|&id| self.position(id)).collect();
        let mut unowned = 0;
        for (index, slot) in self.slots.iter().enumerate() {
            let bytes = self.caches.bytes(slot.tokens.len());
            match slot.owner {
                Some(owner) if members.contains(&owner) => {}
                Some(_) => order.push(index),
                None if unowned < MOST_UNOWNED && bytes <= spare => {
                    order.push(index);
                    unowned += 1;
                    spare -= bytes;
                }
                None => {}
            }
        }
        self.state.arrange(order.iter().copied().map(Some))?;
        let mut old: Vec<Option<Slot>> = self.slots.drain(..).map(Some).collect();
        self.slots = order
            .iter()
            .filter_map(|&index| old[index].take())
            .collect();
        Ok(self.state.clone())
    }

    /// Takes the state that a step left, and the tokens that it added to the first slots.
    pub(super) fn commit(&mut self, state: State, rows: &[Vec<u32>]) {
        self.state = state;
        for (slot, row) in self.slots.iter_mut().zip(rows) {
            slot.tokens.extend(row);
        }
    }
}
