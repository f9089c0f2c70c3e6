//! The operations that every instruction set's vector has.

use super::Lanewise;

/// The lanes of the widest vector. Memory that is laid out for any set is padded to this.
pub const MAX_LANES: usize = 16;

/// [`Self::LANES`] lanes of 32 bits.
///
/// # Safety of the unsafe methods
/// A method that makes a vector, or takes none, requires that the processor has the vector's
/// instructions. A vector that exists thus shows that it does, which is why arithmetic is safe.
/// Loads and stores must accept any address, since int8 kernels pass pointers to bytes. A partial
/// load or store touches no memory beyond the elements that it names.
pub trait Vector: Lanewise {
    const LANES: usize;
    const BYTES: usize = 4 * Self::LANES;
    /// Whether long formulas are faster on [`Four`](super::Four) of these.
    const INTERLEAVES: bool = true;
    /// Whether a partial load or store is one instruction, and as fast as a whole one.
    const HAS_MASKS: bool = false;
    /// Some sets multiply by one lane of a register, so one load serves four steps of a row. A tile
    /// of up to this many vectors leaves the registers for that.
    const MAX_SUMS_BY_LANE: usize = 0;

    /// Ends a step of a tile. Where the compiler would start the next step's loads early and so run
    /// out of registers, this stops it. It emits no instruction.
    #[inline(always)]
    fn keep_order<const ROWS: usize, const WIDE: usize>(_sums: &mut [[Self; WIDE]; ROWS]) {}

    /// The same value in each lane.
    ///
    /// # Safety
    /// The processor must have the instructions.
    unsafe fn splat(value: f32) -> Self;
    /// Loads all lanes.
    ///
    /// # Safety
    /// `from` must be readable for `LANES` floats.
    unsafe fn load(from: *const f32) -> Self;
    /// Stores all lanes.
    ///
    /// # Safety
    /// `to` must be writable for `LANES` floats.
    unsafe fn store(self, to: *mut f32);
    /// Widens half-precision floats.
    ///
    /// # Safety
    /// `from` must be readable for `LANES` elements.
    unsafe fn load_f16(from: *const u16) -> Self;
    /// Rounds to half-precision floats.
    ///
    /// # Safety
    /// `to` must be writable for `LANES` elements.
    unsafe fn store_f16(self, to: *mut u16);
    /// Loads one byte into the low end of each lane.
    ///
    /// # Safety
    /// `from` must be readable for `LANES` bytes.
    unsafe fn widen_bytes(from: *const u8) -> Self;

    /// Loads the first `count` lanes, at most all, and zeroes the rest.
    ///
    /// # Safety
    /// `count` must be at most `LANES`, and `from` readable for that many floats.
    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        Self::load_bytes_up_to(from.cast(), 4 * count)
    }

    /// Stores the first `count` lanes, fewer than all.
    ///
    /// # Safety
    /// `count` must be less than `LANES`, and `to` writable for that many floats.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        self.store_bytes_up_to(to.cast(), 4 * count);
    }

    /// Loads all lanes, or `remaining` if that is fewer.
    ///
    /// # Safety
    /// `from` must be readable for `remaining.min(LANES)` floats.
    #[inline(always)]
    unsafe fn load_up_to(from: *const f32, remaining: usize) -> Self {
        if remaining >= Self::LANES {
            Self::load(from)
        } else {
            Self::load_first(from, remaining)
        }
    }

    /// Stores all lanes, or `remaining` if that is fewer.
    ///
    /// # Safety
    /// `to` must be writable for `remaining.min(LANES)` floats.
    #[inline(always)]
    unsafe fn store_up_to(self, to: *mut f32, remaining: usize) {
        if remaining >= Self::LANES {
            self.store(to)
        } else {
            self.store_first(to, remaining)
        }
    }

    /// Fills the vector with bytes, or with the `remaining` ones and zeros.
    ///
    /// # Safety
    /// `from` must be readable for `remaining.min(BYTES)` bytes.
    #[inline(always)]
    unsafe fn load_bytes_up_to(from: *const u8, remaining: usize) -> Self {
        if remaining >= Self::BYTES {
            return Self::load(from.cast());
        }
        let mut few = [0.0; MAX_LANES];
        copy_short(from, few.as_mut_ptr().cast(), remaining);
        Self::load(few.as_ptr())
    }

    /// Stores all of the vector's bytes, or `remaining` if that is fewer.
    ///
    /// # Safety
    /// `to` must be writable for `remaining.min(BYTES)` bytes.
    #[inline(always)]
    unsafe fn store_bytes_up_to(self, to: *mut u8, remaining: usize) {
        if remaining >= Self::BYTES {
            return self.store(to.cast());
        }
        if remaining == Self::BYTES / 2 {
            return to.copy_from_nonoverlapping(self.to_array().as_ptr().cast(), Self::BYTES / 2);
        }
        copy_short(self.to_array().as_ptr().cast(), to, remaining);
    }

    /// As [`Self::widen_bytes`], with zeros beyond the `remaining` bytes.
    ///
    /// # Safety
    /// `from` must be readable for `remaining.min(LANES)` bytes.
    #[inline(always)]
    unsafe fn widen_bytes_up_to(from: *const u8, remaining: usize) -> Self {
        if remaining >= Self::LANES {
            return Self::widen_bytes(from);
        }
        let mut few = [0; MAX_LANES];
        copy_short(from, few.as_mut_ptr(), remaining);
        Self::widen_bytes(few.as_ptr())
    }

    /// # Safety
    /// The processor must have the instructions.
    #[inline(always)]
    unsafe fn zero() -> Self {
        Self::splat(0.0)
    }

    /// The same bits in each lane.
    ///
    /// # Safety
    /// The processor must have the instructions.
    #[inline(always)]
    unsafe fn splat_bits(bits: i32) -> Self {
        Self::splat(f32::from_bits(bits as u32))
    }

    /// The same byte throughout.
    ///
    /// # Safety
    /// The processor must have the instructions.
    #[inline(always)]
    unsafe fn splat_byte(byte: u8) -> Self {
        Self::splat_bits(i32::from_ne_bytes([byte; 4]))
    }

    /// A mask of the first `count` lanes.
    ///
    /// # Safety
    /// The processor must have the instructions.
    #[inline(always)]
    unsafe fn first_lanes(count: usize) -> Self {
        static INDICES: [f32; MAX_LANES] = [
            0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.,
        ];
        Self::load(INDICES.as_ptr()).less(Self::splat(count.min(MAX_LANES) as f32))
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn to_array(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the array has room for any vector.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }

    /// Four floats, from which [`Self::splat_lane`] takes one at a time.
    ///
    /// # Safety
    /// `from` must be readable for four floats.
    #[inline(always)]
    unsafe fn load_four(from: *const f32) -> Self {
        Self::load_up_to(from, 4)
    }

    /// One of the first four lanes, in all of them.
    #[inline(always)]
    fn splat_lane<const LANE: i32>(self) -> Self {
        self.all(self.to_array()[LANE as usize])
    }

    /// The entries of `table` that the lowest four bits of the lanes pick.
    #[inline(always)]
    fn look_up(self, table: &[f32; 16]) -> Self {
        let mut lanes = self.to_array();
        for lane in &mut lanes[..Self::LANES] {
            *lane = table[lane.to_bits() as usize % 16];
        }
        // SAFETY: the array is as long as any vector.
        unsafe { Self::load(lanes.as_ptr()) }
    }

    fn sqrt(self) -> Self;
    fn less_or_equal(self, other: Self) -> Self;
    /// The sum of the lanes.
    fn sum(self) -> f32;
    /// The greatest lane. Where there is a NaN, any lane.
    fn greatest_lane(self) -> f32;
    /// Writes the sum of each vector's lanes.
    ///
    /// # Safety
    /// `to` must be writable for eight floats.
    unsafe fn store_sums(vectors: [Self; 8], to: *mut f32);
    /// Transposes eight rows of eight floats. Strides count floats.
    ///
    /// # Safety
    /// `from` must be readable and `to` writable for eight rows of eight floats, and they must not
    /// overlap.
    unsafe fn transpose_8x8(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize);

    /// Subtracts `i32` lanes, wrapping.
    fn sub_i32(self, other: Self) -> Self;
    /// Multiplies `i32` lanes, wrapping.
    fn mul_i32(self, other: Self) -> Self;
    /// The sum of the `i32` lanes, wrapping.
    fn sum_i32(self) -> i32;
    /// In each `i32` lane, the sum of its four unsigned bytes.
    #[inline(always)]
    fn sum_bytes(self) -> Self {
        let even_bytes = self.all(f32::from_bits(0x00ff_00ff));
        let halves = self
            .and(even_bytes)
            .add_i32(self.shift_right::<8>().and(even_bytes));
        halves
            .add_i32(halves.shift_left::<16>())
            .shift_right::<16>()
    }

    /// The greater of each of the unsigned bytes.
    fn maximum_u8(self, other: Self) -> Self;
    /// Rounds four vectors' floats, ties to even, adds `zero_point`, and saturates them to one
    /// vector of unsigned bytes, in order. No float may exceed 2³⁰. NaN gives 0 or the zero point.
    fn round_to_bytes(floats: [Self; 4], zero_point: u8) -> Self;

    /// The greater, or NaN if either is.
    #[inline(always)]
    fn maximum(self, other: Self) -> Self {
        let is_number = self.equal(self);
        let takes_other = is_number.and(other.less_or_equal(self).xor(is_number));
        takes_other.select(other, self)
    }

    /// The lesser, or NaN if either is.
    #[inline(always)]
    fn minimum(self, other: Self) -> Self {
        let is_number = self.equal(self);
        let takes_other = is_number.and(self.less_or_equal(other).xor(is_number));
        takes_other.select(other, self)
    }
}

/// A vector that also computes on the two `i16` halves of each lane, wrapping.
pub trait WordVector: Vector {
    fn add_i16(self, other: Self) -> Self;
    fn sub_i16(self, other: Self) -> Self;
    fn shift_left_i16<const BITS: i32>(self) -> Self;
    /// Keeps the signs.
    fn shift_right_i16<const BITS: i32>(self) -> Self;
    /// Shifts whole lanes, and keeps their signs.
    fn shift_right_i32<const BITS: i32>(self) -> Self;
    /// In each `i32` lane, the dot product of its halves in `self` and in `other`.
    fn dot2(self, other: Self) -> Self;

    /// A bit for each lane whose bits differ from `other`'s.
    #[inline(always)]
    fn lanes_unlike(self, other: Self) -> u32 {
        let differences = self.xor(other).to_array();
        (0..Self::LANES)
            .map(|lane| u32::from(differences[lane].to_bits() != 0) << lane)
            .sum()
    }
}

/// Copies fewer than 64 bytes in two pieces that overlap, which takes less time than `memcpy` does.
///
/// # Safety
/// Both pointers must be valid for `count` bytes, and their ranges apart.
#[inline(never)]
pub unsafe fn copy_short(from: *const u8, to: *mut u8, count: usize) {
    macro_rules! by {
        ($($width:literal)*) => {$(
            if count >= $width {
                for at in [0, count - $width] {
                    let bytes = from.add(at).cast::<[u8; $width]>().read();
                    to.add(at).cast::<[u8; $width]>().write(bytes);
                }
                return;
            }
        )*};
    }
    by!(32 16 8 4 2 1);
}
