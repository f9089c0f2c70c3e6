//! Operators that look categories up in a list, and those on maps.

use tindra_ir::op::{FeatureOp, Lookup, MapOp};
use tindra_ir::{DType, Op, Tensor};

use super::{as_matrix, class_labels, float_list, int_list, one_of, stored_list};
use crate::error::{Result, ensure};
use crate::import::{Node, Term, list};
use crate::operators::{Operator, one};
use crate::proto::ML;

pub const TABLE: &[Operator] = &[
    one("CastMap", "cast_to map_form max_map", cast_map)
        .of(ML)
        .ignoring("max_map"),
    one(
        "CategoryMapper",
        "cats_int64s cats_strings default_int64 default_string",
        |n| {
            let ints = one_of("cats_int64s", [int_list(n, "cats_int64s")])?;
            either_way(
                n,
                one_of("cats_strings", [n.strings("cats_strings")?])?,
                ints,
            )
        },
    )
    .of(ML)
    .ignoring("default_int64 default_string"),
    one(
        "DictVectorizer",
        "int64_vocabulary string_vocabulary",
        vectorize_map,
    )
    .of(ML),
    one(
        "LabelEncoder",
        "classes_strings default_float default_int64 default_string default_tensor keys_floats \
         keys_int64s keys_strings keys_tensor values_floats values_int64s values_strings \
         values_tensor",
        encode_labels,
    )
    .of(ML)
    .ignoring("default_float default_int64 default_string"),
    one("OneHotEncoder", "cats_int64s cats_strings zeros", one_hot).of(ML),
    one("ZipMap", "classlabels_int64s classlabels_strings", |n| {
        let zip = MapOp::Zip(class_labels(n, "classlabels_int64s")?);
        Ok(as_matrix(n.first_input()).apply(Op::Map(zip), &[]))
    })
    .of(ML),
];

/// The position of each element among the keys, or else the number of keys.
pub fn look_up(x: Term<'_>, mut keys: Tensor) -> Result<Term<'_>> {
    if matches!(keys.dtype(), DType::I16 | DType::I32) {
        keys = Tensor::vector(
            keys.to_floats()?
                .into_iter()
                .map(|key| key as i64)
                .collect(),
        );
    }
    let (given, wanted) = (x.dtype(), keys.dtype());
    ensure!(
        (given == DType::String) == (wanted == DType::String),
        "the keys are {wanted}, but the input is {given}"
    );
    Ok(x.cast(wanted)
        .apply(Op::Feature(FeatureOp::Lookup(Lookup::new(keys)?)), &[]))
}

/// The same strings or integers, last first. Older operators take the last of equal keys.
fn reversed(list: &Tensor) -> Result<Tensor> {
    Ok(match list.strings() {
        Ok(strings) => {
            Tensor::from_strings(list.shape(), Vec::from_iter(strings).into_iter().rev())?
        }
        Err(_) => Tensor::vector(list.to_ints()?.into_iter().rev().collect()),
    })
}

/// The value that belongs to each element's key, or else the default.
fn translate<'a>(n: &Node<'_, 'a>, x: Term<'a>, keys: Tensor, values: &Tensor) -> Result<Term<'a>> {
    ensure!(
        keys.len() == values.len(),
        "there are {} keys for {} values",
        keys.len(),
        values.len()
    );
    let dtype = values.dtype();
    let default = match stored_list(n, "default_tensor")? {
        Some(default) => n.constant(default.reshape(&[1])?),
        None if dtype == DType::String => {
            let text = n
                .text("default_string")
                .unwrap_or_else(|| "_Unused".to_owned());
            n.constant(Tensor::from_strings(&[1], [text])?)
        }
        None if dtype.is_float() => n.constant(Tensor::vector(vec![
            n.float("default_float").unwrap_or(-0.0),
        ])),
        None => n.vector(&[n.int("default_int64").unwrap_or(-1)]),
    };
    let table = n.concat(&[n.constant(values.clone()), default.cast(dtype)], 0);
    Ok(table.gather(look_up(x, keys)?, 0))
}

/// From strings to integers, or back, as the input's type says.
fn either_way<'a>(n: &Node<'_, 'a>, strings: Tensor, ints: Tensor) -> Result<Term<'a>> {
    let x = n.first_input();
    let (keys, values) = if x.dtype() == DType::String {
        (strings, ints)
    } else {
        (ints, strings)
    };
    translate(n, x, reversed(&keys)?, &reversed(&values)?)
}

fn encode_labels<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    if n.opset < 2 {
        let classes = one_of("classes_strings", [n.strings("classes_strings")?])?;
        let numbers = Tensor::vector((0..classes.len() as i64).collect());
        return either_way(n, classes, numbers);
    }
    let list = |what: &str| {
        let name = |kind: &str| format!("{what}_{kind}");
        let numbers = [float_list(n, &name("floats")), int_list(n, &name("int64s"))];
        let others = [
            n.strings(&name("strings"))?,
            stored_list(n, &name("tensor"))?,
        ];
        one_of(what, numbers.into_iter().chain(others))
    };
    let (x, keys, values) = (n.first_input(), list("keys")?, list("values")?);
    let has_nan = keys.dtype().is_float() && keys.to_floats()?.into_iter().any(f64::is_nan);
    let encoded = translate(n, x, keys, &values)?;
    if !has_nan || n.opset >= 4 {
        return Ok(encoded);
    }
    // Until then NaN equals no key, and so gets the default.
    let no_key = Tensor::vector(vec![1i64]);
    let default = translate(
        n,
        n.number(DType::I64, 0.0),
        no_key,
        &Tensor::zeros(values.dtype(), &[1])?,
    )?;
    Ok(encoded.when(x.equals(x), default))
}

fn one_hot<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let categories = one_of(
        "categories",
        [int_list(n, "cats_int64s"), n.strings("cats_strings")?],
    )?;
    let count = categories.len() as i64;
    let mut from_end = look_up(n.first_input(), reversed(&categories)?)?;
    if !n.flag("zeros", true) {
        // An unknown category is then an index out of range.
        from_end = n.vector(&Vec::from_iter(0..count)).gather(from_end, 0);
    }
    let columns = n.vector(&Vec::from_iter((0..count).rev()));
    Ok(from_end.unsqueeze(&[-1]).equals(columns).cast(DType::F32))
}

/// The keys and the values of the node's input.
fn entries<'a>(n: &Node<'_, 'a>) -> [Term<'a>; 2] {
    let map = n.first_input();
    // There are no results if the emitter has failed.
    map.results(Op::Map(MapOp::Entries))
        .try_into()
        .unwrap_or([map; 2])
}

/// A vector of zeros with the values at these positions. A position just past its end is dropped.
fn spread<'a>(values: Term<'a>, positions: Term<'a>, length: i64) -> Term<'a> {
    let scatter = Op::ScatterElements {
        axis: 0,
        combine: None,
    };
    let zeros = values.zeros(list![length.saturating_add(1)]);
    zeros
        .apply(scatter, &[positions, values])
        .slice(0, 0, length)
}

fn vectorize_map<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let lists = [
        int_list(n, "int64_vocabulary"),
        n.strings("string_vocabulary")?,
    ];
    let vocabulary = one_of("vocabulary", lists)?;
    let ([keys, values], length) = (entries(n), vocabulary.len() as i64);
    let row = spread(values, look_up(keys, vocabulary.clone())?, length);
    // A word that is listed twice fills both columns.
    let firsts = look_up(n.constant(vocabulary.clone()), vocabulary)?;
    Ok(row.gather(firsts, 0).unsqueeze(&[0]))
}

fn cast_map<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let types = [
        ("TO_FLOAT", DType::F32),
        ("TO_INT64", DType::I64),
        ("TO_STRING", DType::String),
    ];
    let [keys, values] = entries(n);
    let values = values.cast(n.choice("cast_to", &types)?);
    let row = if n.choice("map_form", &[("DENSE", false), ("SPARSE", true)])? {
        let length = n.count("max_map").unwrap_or(1) as i64;
        let positions = keys.min(length).when(keys.at_least(0), length);
        let row = spread(values, positions, length);
        let is_given = spread(keys.equals(keys), positions, length);
        let gap = if values.dtype() == DType::String {
            n.constant(Tensor::from_strings(&[], ["0.f"])?)
        } else {
            values.number(values.dtype(), 0.0)
        };
        row.when(is_given, gap)
    } else {
        let ascending = Op::TopK {
            axis: 0,
            greatest: false,
        };
        let order = n
            .node(ascending, &[keys, keys.shape()])
            .pop()
            .unwrap_or(keys);
        values.gather(order, 0)
    };
    Ok(row.unsqueeze(&[0]))
}
