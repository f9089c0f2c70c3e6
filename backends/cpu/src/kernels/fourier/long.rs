//! A transform that is too long for one piece, made of short ones.
//!
//! The *four-step* algorithm sees the signal as a matrix. It transforms the columns, multiplies by
//! twiddle factors, transforms the rows, and transposes. A length without suitable factors first
//! becomes a convolution of a power of two, by Bluestein's algorithm.

use std::f64::consts::PI;
use std::slice::from_raw_parts_mut;
use std::sync::Arc;

use rustfft::Fft;
use rustfft::num_complex::Complex;
use tindra_backend::Result;

use super::{LONGEST_CALL, Real};
use crate::kernels::Call;

pub struct LongTransform<T> {
    length: usize,
    /// The product of these two's lengths is `length`, unless Bluestein's algorithm is used.
    of_column: Arc<dyn Fft<T>>,
    of_row: Arc<dyn Fft<T>>,
}

fn narrowed<T: Real>(number: Complex<f64>) -> Complex<T> {
    Complex::new(T::narrow(number.re), T::narrow(number.im))
}

/// The two factors that are nearest each other, if the library can do each in one call.
fn factors(length: usize) -> Option<(usize, usize)> {
    let candidates = length.div_ceil(LONGEST_CALL)..=length.isqrt();
    let smaller = candidates
        .rev()
        .find(|&factor| length.is_multiple_of(factor))?;
    Some((smaller, length / smaller))
}

impl<T: Real> LongTransform<T> {
    /// `None` if the length is too large.
    pub fn new(length: usize) -> Option<Self> {
        let padded = || length.checked_mul(2)?.checked_next_power_of_two();
        let (rows, columns) = factors(length).or_else(|| factors(padded()?))?;
        Some(Self {
            length,
            of_column: T::plan(rows),
            of_row: T::plan(columns),
        })
    }

    fn matrix_length(&self) -> usize {
        self.of_column.len() * self.of_row.len()
    }

    /// The complex numbers of shared scratch, and of each lane's.
    pub fn scratch_lengths(&self) -> (usize, usize) {
        let matrices = if self.matrix_length() == self.length {
            2
        } else {
            3
        };
        let [column, row] =
            [&self.of_column, &self.of_row].map(|fft| fft.len() + fft.get_inplace_scratch_len());
        (matrices * self.matrix_length(), column.max(row))
    }

    /// Transforms the signal at the start of the shared scratch, in place.
    ///
    /// # Safety
    /// The call must have the scratch of [`Self::scratch_lengths`].
    pub unsafe fn transform(&self, call: &Call<'_>) -> Result<()> {
        let Self { length, .. } = *self;
        let padded = self.matrix_length();
        let signal = call.shared_scratch::<Complex<T>>();
        let spare = signal.add(padded);
        if padded == length {
            return self.four_step(call, signal, spare);
        }

        // With the chirp `c[k] = exp(-πi k² / n)`, the spectrum is `c · ((c · signal) ∗ conj(c))`.
        let filter = spare.add(padded);
        let chirp = |k: usize| {
            let half_turns = (k as u64).pow(2) % (2 * length as u64);
            narrowed::<T>(Complex::cis(-PI * half_turns as f64 / length as f64))
        };
        let zero = Complex::new(T::zero(), T::zero());
        call.for_ranges(padded, 48, |part, _| {
            for k in part {
                let distance = k.min(padded - k);
                let factor = if distance < length {
                    chirp(distance)
                } else {
                    zero
                };
                *signal.add(k) = if k < length {
                    *signal.add(k) * factor
                } else {
                    zero
                };
                *filter.add(k) = factor.conj();
            }
        })?;

        // Convolve by multiplying the spectra. The conjugates make the last transform an inverse.
        self.four_step(call, signal, spare)?;
        self.four_step(call, filter, spare)?;
        call.for_ranges(padded, 4, |part, _| {
            part.for_each(|k| *signal.add(k) = (*signal.add(k) * *filter.add(k)).conj());
        })?;
        self.four_step(call, signal, spare)?;
        let divisor = T::narrow(padded as f64);
        call.for_ranges(length, 48, |part, _| {
            part.for_each(|k| *signal.add(k) = (*signal.add(k)).conj().unscale(divisor) * chirp(k));
        })
    }

    /// Transforms a whole matrix in place. `spare` has room for another.
    unsafe fn four_step(
        &self,
        call: &Call<'_>,
        signal: *mut Complex<T>,
        spare: *mut Complex<T>,
    ) -> Result<()> {
        let rows = self.of_column.len();
        let columns = self.of_row.len();
        // Transforms a strided line in the lane's scratch.
        let transformed =
            |fft: &dyn Fft<T>, from: *const Complex<T>, stride: usize, lane: usize| {
                let line = from_raw_parts_mut(call.lane_scratch::<Complex<T>>(lane), fft.len());
                for (k, number) in line.iter_mut().enumerate() {
                    *number = *from.add(k * stride);
                }
                let scratch = call.lane_scratch::<Complex<T>>(lane).add(fft.len());
                fft.process_with_scratch(
                    line,
                    from_raw_parts_mut(scratch, fft.get_inplace_scratch_len()),
                );
                line
            };

        call.for_ranges(columns, 32 * rows, |part, lane| {
            for column in part {
                let line = transformed(&*self.of_column, signal.add(column), columns, lane);
                let step = Complex::cis(-2.0 * PI * column as f64 / self.matrix_length() as f64);
                let mut twiddle = Complex::new(1.0, 0.0);
                for (row, &number) in line.iter().enumerate() {
                    *spare.add(column * rows + row) = number * narrowed(twiddle);
                    twiddle *= step;
                }
            }
        })?;
        call.for_ranges(rows, 32 * columns, |part, lane| {
            for row in part {
                let line = transformed(&*self.of_row, spare.add(row), rows, lane);
                for (column, &number) in line.iter().enumerate() {
                    *signal.add(column * rows + row) = number;
                }
            }
        })
    }
}
