//! The discrete Fourier transform of each row, by the `rustfft` library.
//!
//! Only forward transforms are planned. The inverse is the conjugate of the forward transform of
//! the conjugate.

mod long;

use std::ops::Range;
use std::slice::from_raw_parts_mut;
use std::sync::{Arc, Mutex, PoisonError};

use long::LongTransform;
use rustfft::num_complex::Complex;
use rustfft::{Fft, FftNum, FftPlanner, FftPlannerScalar};
use tindra_backend::{Error, Result};
use tindra_ir::Dim;

use super::{Call, Kernel, Operands, Scratch};

/// The longest transform that the library does in one call, which cannot be interrupted.
const LONGEST_CALL: usize = 1 << 15;

/// `f32` or `f64`.
pub trait Real: FftNum {
    fn plan(length: usize) -> Arc<dyn Fft<Self>>;
    fn narrow(number: f64) -> Self;
}

impl Real for f32 {
    fn plan(length: usize) -> Arc<dyn Fft<Self>> {
        FftPlanner::new().plan_fft_forward(length)
    }

    fn narrow(number: f64) -> Self {
        number as Self
    }
}

impl Real for f64 {
    // The vector code for doubles would add much to the time of a build, for few models.
    fn plan(length: usize) -> Arc<dyn Fft<Self>> {
        FftPlannerScalar::new().plan_fft_forward(length)
    }

    fn narrow(number: f64) -> Self {
        number
    }
}

enum Plan<T> {
    Short(Arc<dyn Fft<T>>),
    Long(LongTransform<T>),
}

/// `(input [rows, size, parts], length, output [rows, bins, parts])`. A number has a real part and
/// maybe an imaginary one. The second operand only has the transform's length as its size.
pub struct Fourier<T> {
    inverse: bool,
    onesided: bool,
    /// The plan for the last length.
    latest: Mutex<Option<(usize, Arc<Plan<T>>)>>,
}

impl<T: Real> Fourier<T> {
    pub fn new(inverse: bool, onesided: bool, length: &Dim) -> Self {
        let kernel = Self {
            inverse,
            onesided,
            latest: Mutex::default(),
        };
        // Planning now saves the first request that time.
        drop(length.size().and_then(|length| kernel.plan(length)));
        kernel
    }

    /// `None` if the length is 0 or too large.
    fn plan(&self, length: usize) -> Option<Arc<Plan<T>>> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if latest
            .as_ref()
            .is_none_or(|(planned, _)| *planned != length)
        {
            let plan = match length {
                0 => return None,
                1..=LONGEST_CALL => Plan::Short(T::plan(length)),
                _ => Plan::Long(LongTransform::new(length)?),
            };
            *latest = Some((length, Arc::new(plan)));
        }
        latest.as_ref().map(|(_, plan)| plan.clone())
    }

    /// Reads some of a row's numbers into `signal`, which starts at the first of them.
    unsafe fn read(
        &self,
        call: &Call<'_>,
        row: usize,
        range: Range<usize>,
        signal: *mut Complex<T>,
    ) {
        let input = call.operand(0);
        let [_, size, parts] = input.sizes();
        let length = call.operand(1).count();
        let start = input.start::<T>().wrapping_add(row * input.strides[0]);
        let (step, part_step) = (input.strides[1], input.strides[2]);
        // The missing half of a real signal's spectrum is the conjugate of the other, mirrored.
        let last_given = if self.inverse && self.onesided {
            length / 2
        } else {
            length
        };
        for (place, k) in range.enumerate() {
            let is_mirrored = k > last_given;
            let index = if is_mirrored { length - k } else { k };
            let mut number = Complex::new(T::zero(), T::zero());
            if index < size {
                number.re = *start.add(index * step);
                if parts == 2 {
                    number.im = *start.add(index * step + part_step);
                }
            }
            *signal.add(place) = if self.inverse != is_mirrored {
                number.conj()
            } else {
                number
            };
        }
    }

    /// Writes some of a row's bins from `spectrum`, which starts at the first of them.
    unsafe fn write(
        &self,
        call: &Call<'_>,
        row: usize,
        bins: Range<usize>,
        spectrum: *const Complex<T>,
    ) {
        let output = call.operand(2);
        let start = output.start::<T>().add(row * output.strides[0]);
        let (parts, step, part_step) = (output.shape[2], output.strides[1], output.strides[2]);
        let length = T::narrow(call.operand(1).count() as f64);
        let is_of_real_signal = call.operand(0).shape[2] == 1;
        for (place, bin) in bins.enumerate() {
            let mut number = *spectrum.add(place);
            // These bins are sums of real numbers, whatever noise an algorithm leaves in them.
            if is_of_real_signal && (bin == 0 || 2 * bin == call.operand(1).count()) {
                number.im = T::zero();
            }
            if self.inverse {
                number = number.conj().unscale(length);
            }
            *start.add(bin * step) = number.re;
            if parts == 2 {
                // Adding 0 turns -0 into 0, whose angle is the one that NumPy gives.
                *start.add(bin * step + part_step) = number.im + T::zero();
            }
        }
    }
}

impl<T: Real> Kernel for Fourier<T> {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        let length = operands.get(1).count();
        let (shared, per_lane) = match self.plan(length).as_deref() {
            Some(Plan::Short(fft)) => (0, length + fft.get_inplace_scratch_len()),
            Some(Plan::Long(long)) => long.scratch_lengths(),
            None => (0, 0),
        };
        Scratch {
            shared: shared.saturating_mul(size_of::<Complex<T>>()),
            per_lane: per_lane * size_of::<Complex<T>>(),
        }
    }

    fn operations(&self, operands: Operands<'_>) -> usize {
        let length = operands.get(1).count();
        5 * operands.get(0).shape[0] * length * length.max(1).ilog2() as usize
    }

    /// # Safety
    /// The input and the output are of `T`, have the same rows, and do not overlap. The output has
    /// one or two parts, and no more bins than the length.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let length = call.operand(1).count();
        let [rows, bins, _] = call.operand(2).sizes();
        let parts = call.operand(0).shape[2];
        if !(1..=2).contains(&parts) {
            return Err(Error::invalid(format!(
                "a number has 1 or 2 parts, not {parts}"
            )));
        }
        let plan = self.plan(length).ok_or_else(|| {
            Error::invalid(format!(
                "the length is {length}, but must be from 1 to 2^29"
            ))
        })?;
        match &*plan {
            Plan::Short(fft) => call.for_ranges(rows, 8 * length + 32, |rows, lane| {
                let signal = call.lane_scratch::<Complex<T>>(lane);
                for row in rows {
                    self.read(call, row, 0..length, signal);
                    fft.process_with_scratch(
                        from_raw_parts_mut(signal, length),
                        from_raw_parts_mut(signal.add(length), fft.get_inplace_scratch_len()),
                    );
                    self.write(call, row, 0..bins, signal);
                }
            }),
            Plan::Long(long) => {
                let signal = call.shared_scratch::<Complex<T>>();
                for row in 0..rows {
                    call.for_ranges(length, 4, |part, _| {
                        self.read(call, row, part.clone(), signal.add(part.start));
                    })?;
                    long.transform(call)?;
                    call.for_ranges(bins, 4, |part, _| {
                        self.write(call, row, part.clone(), signal.add(part.start));
                    })?;
                }
                Ok(())
            }
        }
    }
}
