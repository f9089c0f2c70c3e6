use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};
use tindra::ir::Tensor;

/// Seeded choices. Only SplitMix64's raw bits come from the library, so that a seed gives the same
/// graphs with any version of it.
pub struct Dice(SplitMix64);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(SplitMix64::seed_from_u64(seed))
    }

    pub fn next(&mut self) -> u64 {
        self.0.next_u64()
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound.max(1) as u64) as usize
    }

    pub fn chance(&mut self, percent: usize) -> bool {
        self.below(100) < percent
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// The right thing, or now and then a near miss.
    pub fn mostly<T>(&mut self, right: T, wrong: T) -> T {
        if self.chance(7) { wrong } else { right }
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in 1..items.len() {
            items.swap(last, self.below(last + 1));
        }
    }

    /// Elements between `-bound` and `bound`.
    pub fn tensor(&mut self, shape: &[usize], bound: f32) -> Tensor {
        let element = |_| (self.below(1 << 20) as f32 / (1 << 19) as f32 - 1.0) * bound;
        Tensor::from_vec(shape, (0..shape.iter().product()).map(element).collect()).unwrap()
    }
}
