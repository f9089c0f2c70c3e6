//! Pools over images of any rank. A *plane* is one channel of one image.

use tindra_backend::Result;
use tindra_ir::Tensor;
use tindra_ir::op::family::Pooling;
use tindra_ir::op::{Pool, PoolOp};

use super::window::Windows;
use super::{KernelCall, scalar};
use crate::dispatch::unknown;
use crate::element::{Output, integer_range};
use crate::walk::coordinates;

pub fn run(call: &KernelCall<'_>, op: Pooling<'_>) -> Result<Vec<Tensor>> {
    call.fill(|y| match op {
        Pooling::Pool(attributes) => pool(call, attributes, y),
        Pooling::ArgMaxPool { pool, column_major } => arg_max_pool(call, pool, column_major, y),
    })
}

fn pool(call: &KernelCall<'_>, pool: &Pool, y: &mut Output<'_>) -> Result<()> {
    let [x] = call.required();
    let windows = Windows::new(&pool.window, &x.shape[2..], &pool.kernel)?;
    let pixels: usize = x.shape[2..].iter().product();
    for window in 0..windows.len() {
        call.cx.tick(64)?;
        let (inside, _) = windows.taps(window);
        let padded = windows.taps_within(window, |axis| 0..axis.before + axis.input + axis.after);
        let padded_count: f64 = padded.iter().map(|(_, taps)| taps.len() as f64).product();
        for plane in 0..x.shape[0] * x.shape[1] {
            call.cx.tick(8)?;
            let index = plane * windows.len() + window;
            let taps = inside.clone().map(|pixel| plane * pixels + pixel);
            if pool.op == PoolOp::Max && !x.dtype.is_float() {
                let (mut greatest, _) = integer_range(x.dtype);
                for tap in taps {
                    call.cx.tick(2)?;
                    greatest = greatest.max(x.int(tap));
                }
                y.set_int(index, greatest);
                continue;
            }

            let mut greatest = f64::NEG_INFINITY;
            let mut sum = -0.0;
            let mut count = 0.0;
            for tap in taps {
                call.cx.tick(2)?;
                greatest = scalar::max(greatest, x.float(tap));
                sum += x.float(tap);
                count += 1.0;
            }
            let value = match pool.op {
                PoolOp::Max => greatest,
                PoolOp::Average => sum / count,
                PoolOp::AverageWithPadding => sum / padded_count,
                PoolOp::Sum => sum,
                other => return Err(unknown(other.name())),
            };
            y.set_float(index, value);
        }
    }
    Ok(())
}

fn arg_max_pool(
    call: &KernelCall<'_>,
    pool: &Pool,
    column_major: bool,
    y: &mut Output<'_>,
) -> Result<()> {
    let [x] = call.required();
    let image_shape = &x.shape[2..];
    let windows = Windows::new(&pool.window, image_shape, &pool.kernel)?;
    let pixels: usize = image_shape.iter().product();
    // The first NaN beats everything.
    let beats = |new: f64, old: f64| !old.is_nan() && (new.is_nan() || new > old);
    for index in 0..y.len() {
        call.cx.tick(64)?;
        let plane_start = index / windows.len() * pixels;
        let element = |pixel: usize| x.float(plane_start + pixel);
        let (mut taps, _) = windows.taps(index % windows.len());
        let Some(mut best) = taps.next() else {
            y.set_int(index, -1);
            continue;
        };
        for pixel in taps {
            call.cx.tick(2)?;
            if beats(element(pixel), element(best)) {
                best = pixel;
            }
        }
        if column_major {
            best = to_column_major(best, image_shape);
        }
        y.set_int(index, (plane_start + best) as i128);
    }
    Ok(())
}

fn to_column_major(row_major: usize, shape: &[usize]) -> usize {
    let mut offset = 0;
    for (coordinate, size) in coordinates(row_major, shape).iter().zip(shape).rev() {
        offset = offset * size + coordinate;
    }
    offset
}
