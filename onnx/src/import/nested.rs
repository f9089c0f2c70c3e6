//! Graphs nested in `If` and `Loop`. They are closed, so a value from outside becomes a further
//! argument, or is copied in if it is a constant. Their arguments' types come from the values
//! passed, never from what the file declares.

use std::cell::RefCell;
use std::collections::HashMap;

use tindra_ir::op::{Body, OptionalOp};
use tindra_ir::{DType, Dim, Op, Port, TensorType, Type, ValueId};

use super::{Emitter, Term};
use crate::error::{Error, Result, ensure};

/// How much of its arguments' types a nested graph is told. A graph that never runs for the shapes
/// at hand need not make sense for them, so one that is refused is tried again with less.
#[derive(Clone, Copy, PartialEq)]
enum Detail {
    Sizes,
    Ranks,
    Nothing,
}

/// A nested graph under construction; `'o` is the life of the graph around it.
pub struct Nest<'o> {
    pub emitter: Emitter,
    detail: Detail,
    /// Sizes that are equal outside share a symbol inside.
    symbols: RefCell<HashMap<Dim, Dim>>,
    inner: RefCell<HashMap<ValueId, Option<ValueId>>>,
    captured: RefCell<Vec<Term<'o>>>,
}

/// Makes a nested graph's results from its parameters.
pub type Build<'f, 'o> = &'f dyn for<'i> Fn(&'i Nest<'o>, &[Term<'i>]) -> Result<Vec<Term<'i>>>;

impl<'o> Nest<'o> {
    fn new(outer: &Emitter, detail: Detail) -> Self {
        let (symbols, inner, captured) = Default::default();
        Self {
            emitter: outer.nested(),
            detail,
            symbols,
            inner,
            captured,
        }
    }

    fn parameter(&self, ty: &Type) -> Term<'_> {
        let mut symbols = self.symbols.borrow_mut();
        let ty = match ty {
            Type::Tensor(ty) if self.detail == Detail::Nothing => {
                TensorType::unranked(ty.dtype()).into()
            }
            _ => ty.clone().map_dims(|_, size| match size {
                _ if self.detail == Detail::Ranks || size.is_unknown() => Dim::UNKNOWN,
                _ if size.fixed().is_some() => size.clone(),
                _ => {
                    let next = symbols.len();
                    symbols
                        .entry(size.clone())
                        .or_insert_with(|| Dim::symbol(&format!("n{next}")))
                        .clone()
                }
            }),
        };
        self.emitter
            .input(&format!("argument{}", self.emitter.input_count()), ty)
    }

    /// The value inside that stands for one outside.
    pub fn capture(&self, outer: Term<'o>) -> Term<'_> {
        let make = || match outer.constant() {
            Some(constant) => self.emitter.constant(constant).id,
            None => {
                self.captured.borrow_mut().push(outer);
                self.parameter(outer.fact().ty()).id
            }
        };
        match outer.id {
            Some(id) => Term {
                emitter: &self.emitter,
                id: *self.inner.borrow_mut().entry(id).or_insert_with(make),
            },
            None => self
                .emitter
                .fail(Error::Invalid("a value around it is in error".into())),
        }
    }

    fn run<'i>(&'i self, build: Build<'_, 'o>, parameters: &[Term<'i>]) -> Result<()> {
        let results = build(self, parameters);
        self.emitter.check()?;
        results?
            .into_iter()
            .enumerate()
            .for_each(|(k, result)| self.emitter.output(&format!("result{k}"), result));
        Ok(())
    }

    fn finish(self) -> Result<(Body, Vec<Term<'o>>)> {
        Ok((self.emitter.finish()?.into(), self.captured.into_inner()))
    }
}

fn with_less_detail<T>(attempt: impl Fn(Detail) -> Result<T>) -> Result<T> {
    attempt(Detail::Sizes).or_else(|error| match error {
        Error::Invalid(_) => attempt(Detail::Ranks)
            .or_else(|_| attempt(Detail::Nothing))
            .or(Err(error)),
        _ => Err(error),
    })
}

/// Adds an `If`. Both branches take all that either captures, which `captures` must list.
pub fn branch<'o>(
    condition: Term<'o>,
    captures: &[Term<'o>],
    branches: [Build<'_, 'o>; 2],
) -> Result<Vec<Term<'o>>> {
    let [then, otherwise] = branches.map(|build| {
        with_less_detail(|detail| {
            let nest = Nest::new(condition.emitter, detail);
            captures.iter().for_each(|&outer| _ = nest.capture(outer));
            nest.run(build, &[])?;
            nest.finish()
        })
    });
    let ((then, arguments), (otherwise, _)) = (then?, otherwise?);
    Ok(condition.emitter.node(
        Op::If { then, otherwise },
        &[vec![condition], arguments].concat(),
    ))
}

/// Adds a `Loop`. The body takes the index, `true` and the carried values, and gives what the IR's
/// does.
pub fn repeat<'o>(
    count: Term<'o>,
    condition: Term<'o>,
    carried: &[Term<'o>],
    build: Build<'_, 'o>,
) -> Result<Vec<Term<'o>>> {
    let outer = count.emitter;
    outer.check()?;
    let (body, captured) = with_less_detail(|detail| {
        // The carried values start with their first types, which are loosened until the body keeps
        // to them.
        let mut types: Vec<Type> = carried
            .iter()
            .map(|value| value.fact().ty().clone())
            .collect();
        loop {
            let nest = Nest::new(outer, detail);
            let scalars = [DType::I64, DType::Bool].map(|dtype| {
                nest.emitter
                    .input(dtype.name(), TensorType::scalar(dtype).into())
            });
            nest.run(
                build,
                &scalars
                    .into_iter()
                    .chain(types.iter().map(|ty| nest.parameter(ty)))
                    .collect::<Vec<_>>(),
            )?;
            let (body, captured) = nest.finish()?;
            let (taken, given) = (&body.signature().inputs()[2..], body.signature().outputs());
            ensure!(
                given.len() > types.len(),
                "the body must give a condition and {} carried values",
                types.len()
            );
            let loosened: Vec<Type> = (0..types.len())
                .map(|k| loosen(&types[k], taken[k].ty(), given[k + 1].ty()))
                .collect();
            if std::mem::replace(&mut types, loosened) == types {
                return Ok((body, captured));
            }
        }
    })?;
    let operands = [&[count, condition], carried, &captured].concat();
    let results = outer.node(
        Op::Loop {
            body: body.clone(),
            carried: carried.len(),
        },
        &operands,
    );
    // A result has the type that the body gives, even if its first value was an optional.
    let is_optional = |ty: &Type| matches!(ty, Type::Optional(_));
    let typed = |(result, given): (Term<'o>, &Port)| match is_optional(result.fact().ty())
        && !is_optional(given.ty())
    {
        true => result.apply(Op::Optional(OptionalOp::GetElement), &[]),
        false => result,
    };
    Ok(results
        .into_iter()
        .zip(&body.signature().outputs()[1..])
        .map(typed)
        .collect())
}

/// A carried value's type, without what the body changes between taking and giving it.
fn loosen(ty: &Type, taken: &Type, given: &Type) -> Type {
    match (ty, taken.shape(), given.shape()) {
        _ if matches!(given, Type::Optional(_)) && !matches!(ty, Type::Optional(_)) => {
            given.clone()
        }
        (_, Some(taken), Some(given)) if taken.len() == given.len() => {
            ty.clone().map_dims(|axis, size| {
                if taken[axis] == given[axis] {
                    size.clone()
                } else {
                    Dim::UNKNOWN
                }
            })
        }
        (Type::Tensor(ty), ..) => TensorType::unranked(ty.dtype()).into(),
        _ => ty.clone(),
    }
}
