//! Graphs nested in `If` and `Loop`. They are closed, so a value from outside becomes a further
//! argument, or is copied in if it is a constant. Their arguments' types come from the values
//! passed, never from what the file declares.

use std::cell::RefCell;
use std::collections::HashMap;

use tindra_ir::op::{Body, OptionalOp};
use tindra_ir::{DType, Dim, Op, TensorType, Type, ValueId};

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
pub struct Subgraph<'o> {
    pub emitter: Emitter,
    detail: Detail,
    /// Sizes that are equal outside share a symbol inside.
    symbols: RefCell<HashMap<Dim, Dim>>,
    /// For each value outside that has been captured, the value that stands for it inside.
    inner: RefCell<HashMap<ValueId, Option<ValueId>>>,
    /// The values outside that must be passed as further arguments.
    captured: RefCell<Vec<Term<'o>>>,
}

/// Makes a nested graph's results from its parameters.
pub type BuildSubgraph<'f, 'o> =
    &'f dyn for<'i> Fn(&'i Subgraph<'o>, &[Term<'i>]) -> Result<Vec<Term<'i>>>;

impl<'o> Subgraph<'o> {
    fn new(outer: &Emitter, detail: Detail) -> Self {
        Self {
            emitter: outer.nested(),
            detail,
            symbols: RefCell::default(),
            inner: RefCell::default(),
            captured: RefCell::default(),
        }
    }

    /// Adds an input for an argument of this type.
    fn parameter(&self, ty: &Type) -> Term<'_> {
        let ty = match ty {
            Type::Tensor(ty) if self.detail == Detail::Nothing => {
                TensorType::unranked(ty.dtype()).into()
            }
            _ => ty.clone().map_dims(|_, size| self.inner_size(size)),
        };
        let name = format!("argument{}", self.emitter.input_count());
        self.emitter.input(&name, ty)
    }

    /// What the nested graph is told of a size outside.
    fn inner_size(&self, size: &Dim) -> Dim {
        if self.detail == Detail::Ranks || size.is_unknown() {
            return Dim::UNKNOWN;
        }
        if size.fixed().is_some() {
            return size.clone();
        }
        let mut symbols = self.symbols.borrow_mut();
        if let Some(known) = symbols.get(size) {
            return known.clone();
        }
        // Errors show the symbol, so it keeps the name that it has outside if that is free.
        let own = size.as_symbol().filter(|_| size.follows_from_inputs());
        let numbered = (symbols.len()..).map(|number| format!("n{number}"));
        let names = own.map(ToString::to_string).into_iter().chain(numbered);
        let inner = names
            .map(|name| Dim::symbol(&name))
            .find(|symbol| symbols.values().all(|taken| taken != symbol))
            .expect("the numbers do not end");
        symbols.insert(size.clone(), inner.clone());
        inner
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
        let Some(outer_id) = outer.id else {
            let error = Error::Invalid("a value around it is in error".into());
            return self.emitter.fail(error);
        };
        let id = *self.inner.borrow_mut().entry(outer_id).or_insert_with(make);
        Term {
            emitter: &self.emitter,
            id,
        }
    }

    /// Builds the nodes, and makes their results the outputs.
    fn run<'i>(&'i self, build: BuildSubgraph<'_, 'o>, parameters: &[Term<'i>]) -> Result<()> {
        let results = build(self, parameters);
        self.emitter.check()?;
        for (index, result) in results?.into_iter().enumerate() {
            self.emitter.output(&format!("result{index}"), result);
        }
        Ok(())
    }

    fn finish(self) -> Result<(Body, Vec<Term<'o>>)> {
        Ok((self.emitter.finish()?.into(), self.captured.into_inner()))
    }
}

/// Tries each level of detail in turn. If all fail, the error is that of the first.
fn with_less_detail<T>(attempt: impl Fn(Detail) -> Result<T>) -> Result<T> {
    match attempt(Detail::Sizes) {
        Err(first_error @ Error::Invalid(_)) => attempt(Detail::Ranks)
            .or_else(|_| attempt(Detail::Nothing))
            .map_err(|_| first_error),
        outcome => outcome,
    }
}

/// Adds an `If`. Both branches take all that either captures, which `captures` must list.
pub fn emit_if<'o>(
    condition: Term<'o>,
    captures: &[Term<'o>],
    branches: [BuildSubgraph<'_, 'o>; 2],
) -> Result<Vec<Term<'o>>> {
    let [then, otherwise] = branches.map(|build| {
        with_less_detail(|detail| {
            let subgraph = Subgraph::new(condition.emitter, detail);
            for &outer in captures {
                subgraph.capture(outer);
            }
            subgraph.run(build, &[])?;
            subgraph.finish()
        })
    });
    let (then, arguments) = then?;
    let (otherwise, _) = otherwise?;
    let operands = [vec![condition], arguments].concat();
    Ok(condition
        .emitter
        .node(Op::If { then, otherwise }, &operands))
}

/// Adds a `Loop`. The body takes the index, `true` and the carried values. It gives the condition,
/// the next carried values, and any values to be stacked.
pub fn emit_loop<'o>(
    count: Term<'o>,
    condition: Term<'o>,
    carried: &[Term<'o>],
    build: BuildSubgraph<'_, 'o>,
) -> Result<Vec<Term<'o>>> {
    let outer = count.emitter;
    outer.check()?;
    let (body, captured) = with_less_detail(|detail| loop_body(outer, detail, carried, build))?;
    let op = Op::Loop {
        body: body.clone(),
        carried: carried.len(),
    };
    let operands = [&[count, condition], carried, &captured].concat();
    let mut results = outer.node(op, &operands);

    // A result has the type that the body gives, even if its first value was an optional.
    let after_condition = &body.signature().outputs()[1..];
    for (result, given) in results.iter_mut().zip(after_condition) {
        if is_optional(result.fact().ty()) && !is_optional(given.ty()) {
            *result = result.apply(Op::Optional(OptionalOp::GetElement), &[]);
        }
    }
    Ok(results)
}

/// Builds a loop's body, and lists what it captures. The carried values start with the types of
/// their first values, which are loosened until the body keeps to them.
fn loop_body<'o>(
    outer: &Emitter,
    detail: Detail,
    carried: &[Term<'o>],
    build: BuildSubgraph<'_, 'o>,
) -> Result<(Body, Vec<Term<'o>>)> {
    let mut types: Vec<Type> = carried
        .iter()
        .map(|value| value.fact().ty().clone())
        .collect();
    loop {
        let subgraph = Subgraph::new(outer, detail);
        let scalar_input = |dtype: DType| {
            let ty = TensorType::scalar(dtype).into();
            subgraph.emitter.input(dtype.name(), ty)
        };
        let index = scalar_input(DType::I64);
        let condition = scalar_input(DType::Bool);
        let mut parameters = vec![index, condition];
        parameters.extend(types.iter().map(|ty| subgraph.parameter(ty)));
        subgraph.run(build, &parameters)?;
        let (body, captured) = subgraph.finish()?;

        ensure!(
            body.signature().outputs().len() > types.len(),
            "the body must give a condition and {} carried values",
            types.len()
        );
        let taken = &body.signature().inputs()[2..];
        let given = &body.signature().outputs()[1..];
        let loosened: Vec<Type> = (0..types.len())
            .map(|k| loosen(&types[k], taken[k].ty(), given[k].ty()))
            .collect();
        if loosened == types {
            return Ok((body, captured));
        }
        types = loosened;
    }
}

fn is_optional(ty: &Type) -> bool {
    matches!(ty, Type::Optional(_))
}

/// A carried value's type, without what the body changes between taking and giving it.
fn loosen(ty: &Type, taken: &Type, given: &Type) -> Type {
    if is_optional(given) && !is_optional(ty) {
        return given.clone();
    }
    match (ty, taken.shape(), given.shape()) {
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
