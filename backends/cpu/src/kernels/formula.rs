//! A fused chain of element-wise functions, as a short program over numbered slots.

use super::Rows;
use super::function::{Function, FunctionBlock, Source};
use crate::simd::{Isa, MAX_LANES};

/// Where an instruction finds an operand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slot {
    Input(usize),
    Number(usize),
    /// The result of an earlier instruction.
    Result(usize),
}

#[derive(Clone, Debug)]
pub struct Instruction {
    pub function: Function,
    pub operands: Vec<Slot>,
}

/// Its value is that of its last instruction.
#[derive(Clone, Debug, Default)]
pub struct Formula {
    pub instructions: Vec<Instruction>,
    /// Each number fills a vector.
    pub numbers: Vec<[f32; MAX_LANES]>,
}

impl Formula {
    pub fn number(&mut self, value: f32) -> Slot {
        self.numbers.push([value; MAX_LANES]);
        Slot::Number(self.numbers.len() - 1)
    }

    /// Runs instruction number `index` on a block of `rows` by `columns`. `input` and `result` say
    /// where an input and an earlier result lie.
    ///
    /// # Safety
    /// `target`, and all that `input` and `result` give for the instruction's slots, must be as
    /// [`Function::apply`] requires.
    #[inline(always)]
    pub unsafe fn apply(
        &self,
        isa: Isa,
        index: usize,
        (target, rows, columns): (Rows, usize, usize),
        input: impl Fn(usize) -> Source,
        result: impl Fn(usize) -> Rows,
    ) {
        let instruction = &self.instructions[index];
        let mut block = FunctionBlock {
            sources: [Source::rows(target); 3],
            target,
            rows,
            columns,
        };
        // Filled in place: building the array first and moving it stalls on its own stores.
        for (source, &slot) in block.sources.iter_mut().zip(&instruction.operands) {
            *source = match slot {
                Slot::Input(k) => input(k),
                Slot::Number(k) => Source::splats(Rows {
                    start: self.numbers[k].as_ptr().cast_mut(),
                    stride: 0,
                }),
                Slot::Result(k) => Source::rows(result(k)),
            };
        }
        instruction.function.apply(isa, &block);
    }

    pub fn push(&mut self, function: Function, operands: &[Slot]) -> Slot {
        self.instructions.push(Instruction {
            function,
            operands: operands.to_vec(),
        });
        Slot::Result(self.instructions.len() - 1)
    }

    /// About how many simple passes it costs.
    pub fn cost(&self) -> usize {
        self.instructions
            .iter()
            .map(|instruction| instruction.function.cost())
            .sum()
    }
}
