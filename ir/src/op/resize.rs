//! Attributes and geometry of resizing. It works on one axis after another, so the geometry is that
//! of one axis.

use super::resolve_axes;
use crate::error::{Result, ensure};
use crate::{Bindings, Dim, Fact, Tensor};

/// How a position between two elements picks one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rounding {
    /// The nearer, or the first at a tie.
    HalfDown,
    /// The nearer, or the second at a tie.
    HalfUp,
    /// The first.
    Down,
    /// The second.
    Up,
}

/// How elements around a position are blended.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Interpolation {
    /// One element is copied.
    Nearest(Rounding),
    /// Two elements, by their distance.
    Linear,
    /// Four elements, by Keys' cubic with this coefficient.
    Cubic(f32),
}

impl Interpolation {
    /// The weight of an element at this distance, for the linear and the cubic kind.
    pub fn weight(self, distance: f64) -> f64 {
        match (self, distance.abs()) {
            (Self::Cubic(a), x @ ..=1.0) => {
                ((f64::from(a) + 2.0) * x - (f64::from(a) + 3.0)) * x * x + 1.0
            }
            (Self::Cubic(a), x @ ..2.0) => (((x - 5.0) * x + 8.0) * x - 4.0) * f64::from(a),
            (_, x) => (1.0 - x).max(0.0),
        }
    }
}

/// Where element `i` of the result lies in the input.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Coordinates {
    /// `(i + 1/2) / scale - 1/2`.
    HalfPixel,
    /// As [`Self::HalfPixel`], centred where the scale gives no whole size.
    HalfPixelSymmetric,
    /// As [`Self::HalfPixel`], but 0 if the result has one element.
    PytorchHalfPixel,
    /// `(i + 1/2) / scale`.
    HalfPixelForNearest,
    /// The first and last elements of both coincide.
    AlignCorners,
    /// `i / scale`.
    Asymmetric,
    /// The first and last lie at the ends of a region, given as fractions. Outside the input lies
    /// this value.
    CropAndResize(f32),
}

/// What the second operand of a resize lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResizeTarget {
    /// `f32` factors; sizes are rounded down.
    Scales,
    /// `i64` sizes.
    Sizes,
    /// `i64` sizes that the result fits within, with one scale for all axes.
    SizesAtMost,
    /// `i64` sizes that the result covers, with one scale for all axes.
    SizesAtLeast,
}

/// A resize.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Resize {
    /// What the second operand lists.
    pub target: ResizeTarget,
    /// The axes that it lists them for; all if empty.
    pub axes: Vec<i64>,
    /// How elements are blended.
    pub interpolation: Interpolation,
    /// Where the result's elements lie.
    pub coordinates: Coordinates,
    /// Whether the filter widens when shrinking.
    pub antialias: bool,
    /// Whether taps outside the input are dropped, rather than moved to its edge.
    pub exclude_outside: bool,
}

/// A resize along one axis of known size.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AxisResize {
    /// The axis.
    pub axis: usize,
    /// Its size in the input.
    pub input: usize,
    /// Its size in the result.
    pub output: usize,
    scale: f64,
    region: (f64, f64),
}

/// Scales that are multiples of this fraction's inverse give sizes by exact, symbolic arithmetic.
const SCALE_STEPS: f64 = 256.0;

fn scaled(size: &Dim, scale: f64) -> Dim {
    let steps = scale * SCALE_STEPS;
    match size.size() {
        _ if scale.fract() == 0.0 => size * scale as i64,
        _ if steps.fract() == 0.0 => (size * steps as i64).div_floor(&(SCALE_STEPS as i64).into()),
        // In `f32`, as exporters expect: 10 times 0.7 must be 7.
        Some(size) => Dim::from((size as f32 * scale as f32) as i64),
        None => Dim::UNKNOWN,
    }
}

impl Resize {
    /// A resize of all axes, with half-pixel coordinates.
    pub fn new(target: ResizeTarget, interpolation: Interpolation) -> Self {
        let coordinates = Coordinates::HalfPixel;
        Self {
            target,
            axes: Vec::new(),
            interpolation,
            coordinates,
            antialias: false,
            exclude_outside: false,
        }
    }

    /// Each listed axis with its new size and, if that is known, its scale.
    pub(crate) fn sizes(
        &self,
        shape: &[Dim],
        target: &Fact,
    ) -> Result<Vec<(usize, Dim, Option<f64>)>> {
        let axes = if self.axes.is_empty() {
            (0..shape.len()).collect()
        } else {
            resolve_axes(&self.axes, shape.len())?
        };
        let is_list = target
            .shape()
            .is_none_or(|own| own.len() == 1 && own[0].size().is_none_or(|n| n == axes.len()));
        ensure!(
            is_list,
            "{} axes are resized, but their scales or sizes are {}",
            axes.len(),
            target.ty()
        );
        if self.target == ResizeTarget::Scales {
            let scales = target.tensor().map(Tensor::to_floats).transpose()?;
            ensure!(
                scales.iter().flatten().all(|s| *s > 0.0 && s.is_finite()),
                "scales {target:?} must be positive"
            );
            let along = |(k, axis): (usize, usize)| {
                let scale = scales.as_ref().map(|scales| scales[k]);
                (
                    axis,
                    scale.map_or(Dim::UNKNOWN, |scale| scaled(&shape[axis], scale)),
                    scale,
                )
            };
            return Ok(axes.into_iter().enumerate().map(along).collect());
        }
        let sizes = target
            .elements()
            .unwrap_or_else(|| vec![Dim::UNKNOWN; axes.len()]);
        ensure!(
            !sizes.iter().any(|size| size.is_below(&0.into())),
            "sizes {sizes:?} must not be negative"
        );
        let ratio =
            |(&axis, size): (&usize, &Dim)| Some(size.size()? as f64 / shape[axis].size()? as f64);
        let ratios: Vec<Option<f64>> = axes.iter().zip(&sizes).map(ratio).collect();
        let choose = match self.target {
            ResizeTarget::SizesAtMost => f64::min,
            ResizeTarget::SizesAtLeast => f64::max,
            _ => {
                return Ok(axes
                    .into_iter()
                    .zip(sizes)
                    .zip(ratios)
                    .map(|((a, size), r)| (a, size, r))
                    .collect());
            }
        };
        let scale = ratios
            .into_iter()
            .reduce(|a, b| Some(choose(a?, b?)))
            .flatten();
        let size = |axis: usize| {
            Some(Dim::from(
                (scale? * shape[axis].size()? as f64 + 0.5) as i64,
            ))
        };
        Ok(axes
            .into_iter()
            .map(|axis| (axis, size(axis).unwrap_or(Dim::UNKNOWN), scale))
            .collect())
    }

    /// The axes that change, for operands that have passed the type rule. Fails if the scales or
    /// sizes do not suit the shape.
    pub fn resolve(
        &self,
        shape: &[usize],
        target: &Tensor,
        region: Option<&Tensor>,
    ) -> Result<Vec<AxisResize>> {
        let sizes = self.sizes(
            &shape.iter().map(|&size| size.into()).collect::<Vec<_>>(),
            &target.clone().into(),
        )?;
        let region = region
            .map(Tensor::to_floats)
            .transpose()?
            .unwrap_or_default();
        let mut changed = Vec::new();
        for (k, (axis, output, scale)) in sizes.iter().enumerate() {
            let region = region
                .get(k)
                .zip(region.get(k + sizes.len()))
                .map_or((0.0, 1.0), |(&from, &to)| (from, to));
            let (input, output, scale) = (
                shape[*axis],
                Bindings::new().size(output)?,
                scale.unwrap_or(1.0),
            );
            if input != output || scale != 1.0 || region != (0.0, 1.0) {
                changed.push(AxisResize {
                    axis: *axis,
                    input,
                    output,
                    scale,
                    region,
                });
            }
        }
        Ok(changed)
    }

    /// `round` is applied to each step.
    fn position(&self, along: &AxisResize, index: usize, round: fn(f64) -> f64) -> f64 {
        let (i, last_in, last_out) = (
            index as f64,
            along.input as f64 - 1.0,
            along.output as f64 - 1.0,
        );
        let shrunk = |x: f64| round(x / round(along.scale));
        let (from, to) = along.region;
        round(match self.coordinates {
            Coordinates::PytorchHalfPixel | Coordinates::AlignCorners if along.output == 1 => 0.0,
            Coordinates::HalfPixel | Coordinates::PytorchHalfPixel => shrunk(i + 0.5) - 0.5,
            Coordinates::HalfPixelSymmetric => {
                (along.input as f64 - along.output as f64 / along.scale) / 2.0 + shrunk(i + 0.5)
                    - 0.5
            }
            Coordinates::HalfPixelForNearest => shrunk(i + 0.5),
            Coordinates::AlignCorners => i * last_in / last_out,
            Coordinates::Asymmetric => shrunk(i),
            Coordinates::CropAndResize(_) if along.output == 1 => (from + to) / 2.0 * last_in,
            Coordinates::CropAndResize(_) => from * last_in + i * (to - from) * last_in / last_out,
        })
    }

    /// The input's indices and their weights, for one index of the result. `None` outside a cropped
    /// input.
    pub fn taps(&self, along: &AxisResize, index: usize) -> Option<Vec<(usize, f64)>> {
        let last = along.input.checked_sub(1)? as f64;
        // Which element is nearest turns on the last bit, and models were trained with `f32` there.
        let single = self.position(along, index, |x| f64::from(x as f32));
        if matches!(self.coordinates, Coordinates::CropAndResize(_))
            && !(0.0..=last).contains(&single)
        {
            return None;
        }
        let radius = match self.interpolation {
            Interpolation::Linear => 1.0,
            Interpolation::Cubic(_) => 2.0,
            Interpolation::Nearest(rounding) => {
                let nearest = match rounding {
                    Rounding::HalfDown => (single - 0.5).ceil(),
                    Rounding::HalfUp => (single + 0.5).floor(),
                    Rounding::Down => single.floor(),
                    Rounding::Up => single.ceil(),
                };
                return Some(vec![(nearest.clamp(0.0, last) as usize, 1.0)]);
            }
        };
        let (x, stretch) = (
            self.position(along, index, |x| x),
            if self.antialias {
                along.scale.min(1.0)
            } else {
                1.0
            },
        );
        let reach = ((x - radius / stretch).ceil() as i64..=(x + radius / stretch).floor() as i64)
            .map(|tap| tap as f64);
        let mut taps: Vec<(usize, f64)> = reach
            .filter(|tap| !self.exclude_outside || (0.0..=last).contains(tap))
            .map(|tap| {
                (
                    tap.clamp(0.0, last) as usize,
                    self.interpolation.weight((tap - x) * stretch),
                )
            })
            .filter(|&(_, weight)| weight != 0.0)
            .collect();
        let total: f64 = taps.iter().map(|(_, weight)| weight).sum();
        taps.iter_mut().for_each(|(_, weight)| *weight /= total);
        Some(taps)
    }
}
