//! Which instruction sets there are, and what each offers the drivers.

use std::fmt;
use std::ops::Deref;

use crate::kernels::blocked::BlockedKernel;
use crate::kernels::gemm::FloatKernels;
use crate::kernels::int8::Int8Kernel;

/// A set of vector instructions that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionSet(pub(crate) Isa);

/// The kernels of an instruction set. One exists only for a set that this processor has, which the
/// unsafe code that takes it relies on.
#[derive(Clone, Copy)]
pub struct Isa(&'static Kernels);

/// Everything that differs from one instruction set to the next.
pub struct Kernels {
    pub name: &'static str,
    pub registers: Registers,
    pub floats: &'static FloatKernels,
    /// Each matrix of bytes gets the one that is cheapest for its weights.
    pub bytes: &'static [&'static Int8Kernel],
    pub blocked: &'static BlockedKernel,
}

/// Which [`Vector`](super::Vector) a set's element-wise code runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Registers {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl InstructionSet {
    /// Those that can run here, the fastest first. The last is always the portable one.
    pub fn available() -> Vec<Self> {
        let mut sets = Vec::new();
        #[cfg(target_arch = "x86_64")]
        sets.extend(
            super::avx512::available()
                .into_iter()
                .chain(super::avx2::available()),
        );
        #[cfg(target_arch = "aarch64")]
        sets.extend(super::neon::available());
        sets.push(&super::portable::PORTABLE);
        sets.into_iter().map(|kernels| Self(Isa(kernels))).collect()
    }

    /// On x86-64 `avx512-vnni`, `avx512`, `avx-vnni` or `avx2`. On Arm `neon-i8mm`, `neon` or
    /// `neon-baseline`. Anywhere `portable`. Later releases may add to these.
    pub fn name(self) -> &'static str {
        self.0.name
    }

    /// The available sets, and those that only tests choose: tunings for other processors, and sets
    /// with an instruction that this one lacks modelled in software.
    #[cfg(test)]
    pub(crate) fn testable() -> Vec<Self> {
        let others: Vec<&'static Kernels> = Vec::new();
        #[cfg(target_arch = "x86_64")]
        let others = [others, super::avx2::modelled()].concat();
        Self::available()
            .into_iter()
            .chain(others.into_iter().map(|kernels| Self(Isa(kernels))))
            .collect()
    }
}

impl Isa {
    #[cfg(test)]
    pub const PORTABLE: Self = Self(&super::portable::PORTABLE);

    /// The floats in a vector.
    pub fn lanes(self) -> usize {
        self.floats.f32.column_step
    }
}

impl Deref for Isa {
    type Target = Kernels;

    #[inline(always)]
    fn deref(&self) -> &Kernels {
        self.0
    }
}

impl PartialEq for Isa {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Isa {}

impl fmt::Debug for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name)
    }
}
