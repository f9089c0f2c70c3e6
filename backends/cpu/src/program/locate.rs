//! Finds the memory of a segment's buffers, and makes the tensors that it gives.
#![allow(unsafe_code)]

use smallvec::SmallVec;
use tindra_backend::{Error, Result};
use tindra_interpreter::shared::{NodeContext, take};
use tindra_ir::{DType, Tensor, Value};

use super::binding::SegmentBinding;
use super::{Location, Segment, Takeover};

/// A tensor that is reused grows by at most this many bytes. Growing writes zeros without giving
/// way, whereas a new tensor's pages are first touched by the kernel's pieces.
const LARGEST_GROWTH: usize = 1 << 20;

/// The start of each buffer of the segment that is running.
#[derive(Default)]
pub struct BufferStarts(pub Vec<*mut u8>);

// SAFETY: the pointers are written anew by each segment before it uses them.
unsafe impl Send for BufferStarts {}

/// A segment at one request's sizes, with the registers that it reads and writes.
pub struct Locator<'a> {
    pub cx: &'a NodeContext<'a>,
    pub segment: &'a Segment,
    pub binding: &'a SegmentBinding,
    pub registers: &'a mut [Value],
    /// The registers that nothing reads after this segment.
    pub expiring: &'a [usize],
    /// Whether a register's tensor is outside the run's memory limit.
    pub is_planned: &'a dyn Fn(usize) -> bool,
}

impl Locator<'_> {
    /// Lists each buffer's start in `starts`.
    pub fn locate(&mut self, arena: *mut u8, starts: &mut Vec<*mut u8>) -> Result<()> {
        let Self {
            segment, binding, ..
        } = *self;
        let mut taken = SmallVec::<[Takeover; 4]>::new();
        for &takeover in &segment.takeovers {
            if self.take_over(takeover)? {
                taken.push(takeover);
            }
        }

        starts.clear();
        for (index, buffer) in segment.buffers.iter().enumerate() {
            let elements = binding.numbers[buffer.length];
            // The arena was planned for these sizes, but other memory has a length of its own.
            let if_long_enough = |start: *mut u8, bytes: usize| {
                if bytes / (buffer.dtype.bits() / 8) < elements {
                    return Err(Error::invalid("a tensor is smaller than its type says"));
                }
                Ok(start)
            };
            starts.push(match &buffer.location {
                Location::Arena(data) => {
                    arena.wrapping_add(binding.placement.offset(*data).unwrap_or(0))
                }
                Location::Kernel | Location::InOutput(_) => std::ptr::null_mut(),
                Location::Constant(block) => if_long_enough(block.start(), block.len())?,
                Location::Input(_) if taken.iter().any(|it| it.input == index) => {
                    std::ptr::null_mut()
                }
                Location::Input(register) => {
                    let bytes = self.registers[*register].tensor()?.bytes();
                    if_long_enough(bytes.as_ptr().cast_mut(), bytes.len())?
                }
                Location::Output(register, shape) => {
                    if !taken.iter().any(|it| it.output == index) {
                        self.make_output(*register, buffer.dtype, &binding.numbers[shape.clone()])?;
                    }
                    let Value::Tensor(tensor) = &mut self.registers[*register] else {
                        unreachable!("it was just made")
                    };
                    let bytes = tensor.bytes_mut()?;
                    if_long_enough(bytes.as_mut_ptr(), bytes.len())?
                }
            });
        }

        // Point the buffers that lie in an output at it. None is longer than that output.
        for (index, buffer) in segment.buffers.iter().enumerate() {
            if let Location::InOutput(output) = buffer.location {
                starts[index] = starts[output];
            }
        }
        for Takeover { input, output } in taken {
            starts[input] = starts[output];
        }
        Ok(())
    }

    /// Makes an input's tensor the output, if nothing else holds it or will read it.
    fn take_over(&mut self, Takeover { input, output }: Takeover) -> Result<bool> {
        let [input, output] = [input, output].map(|index| &self.segment.buffers[index]);
        let (&Location::Input(from), Location::Output(to, shape)) =
            (&input.location, &output.location)
        else {
            unreachable!("a takeover goes from an input to an output");
        };
        let Value::Tensor(tensor) = &mut self.registers[from] else {
            return Ok(false);
        };
        let shape = &self.binding.numbers[shape.clone()];
        let is_whole = tensor.len() == self.binding.numbers[input.length];
        let grows = tensor.len() <= self.binding.numbers[output.length];
        let is_last_use = self.expiring.contains(&from);
        if !is_last_use || !is_whole || !grows || !can_become(tensor, output.dtype, shape) {
            return Ok(false);
        }
        let cx = self.cx.counting_results(!(self.is_planned)(*to));
        cx.grow(tensor, shape)?;
        self.registers[*to] = take(&mut self.registers[from]);
        Ok(true)
    }

    /// Puts a tensor into a register, in the memory of the one that is there if that suits.
    fn make_output(&mut self, register: usize, dtype: DType, shape: &[usize]) -> Result<()> {
        let cx = self.cx.counting_results(!(self.is_planned)(register));
        let value = &mut self.registers[register];
        if let Value::Tensor(old) = value
            && can_become(old, dtype, shape)
        {
            return cx.recycle(old, shape);
        }
        cx.release(take(value));
        *value = cx.zeros(dtype, shape)?.into();
        Ok(())
    }
}

/// Whether a tensor's memory can be reused for one of this type.
fn can_become(tensor: &mut Tensor, dtype: DType, shape: &[usize]) -> bool {
    let largest = tensor.bytes().len() + LARGEST_GROWTH;
    tensor.dtype() == dtype
        && tensor.is_exclusive()
        && dtype.bytes_for(shape).is_some_and(|bytes| bytes <= largest)
}
