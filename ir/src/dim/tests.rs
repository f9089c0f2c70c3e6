use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Bindings, Dim, Symbol, polynomial};

#[test]
fn equal_sizes_have_one_form() {
    let (b, s) = (Dim::symbol("b"), Dim::symbol("s"));
    assert_eq!((&b * &s * 768).div_floor(&(&b * 64)), &s * 12);
    assert_eq!(((&s + &b) * 192).div_floor(&((&s + &b) * 3)), 64.into());
    assert_eq!((&s + 1) * (&s - 1), &s * &s - 1);
    assert_eq!(s.lesser(&i64::MAX.into()), s);
    assert_eq!(s.broadcast(&s.lesser(&512.into())), Some(s.clone()));
    assert_eq!(
        s.div_ceil(&2.into()).div_ceil(&2.into()),
        s.div_ceil(&4.into())
    );
    assert_eq!((&s * 2 - &b + 1).to_string(), "-b + 2*s + 1");
}

#[test]
fn runaway_expressions_become_unknown() {
    let grown = (0..100).fold(Dim::symbol("n"), |dim, _| &dim * &dim + Dim::symbol("m"));
    assert!(grown.is_unknown());
    assert!((Dim::from(i64::MAX) + 1).is_unknown());
}

/// An expression, and its value by plain arithmetic where a, b and c are 7, 0 and 12.
fn expression() -> impl Strategy<Value = (Dim, Option<i64>)> {
    let leaf = prop_oneof![
        (-9i64..10).prop_map(|n| (Dim::from(n), Some(n))),
        prop::sample::select(vec![("a", 7), ("b", 0), ("c", 12)])
            .prop_map(|(name, n)| (Dim::symbol(name), Some(n))),
    ];
    leaf.prop_recursive(5, 24, 2, |inner| {
        (inner.clone(), inner, 0..7).prop_map(|((a, x), (b, y), op)| {
            let both = |f: fn(i64, i64) -> Option<i64>| f(x?, y?);
            match op {
                0 => (a + b, both(i64::checked_add)),
                1 => (a - b, both(i64::checked_sub)),
                2 => (a * b, both(i64::checked_mul)),
                3 => (a.lesser(&b), both(|x, y| Some(x.min(y)))),
                4 => (a.greater(&b), both(|x, y| Some(x.max(y)))),
                _ => (a.div_floor(&b), both(polynomial::div_floor)),
            }
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000,
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn simplifying_keeps_the_value((dim, expected) in expression()) {
        let mut sizes = Bindings::new();
        for (name, size) in [("a", 7), ("b", 0), ("c", 12)] {
            sizes.set(&Symbol::named(name), size).unwrap();
        }
        if let Some(expected) = expected.filter(|_| !dim.is_unknown()) {
            prop_assert_eq!(sizes.evaluate(&dim), Ok(expected), "{}", dim);
            let substituted = dim.substitute(&|symbol| sizes.get(symbol).map(Dim::from));
            prop_assert_eq!(substituted, Dim::from(expected));
        }
    }
}

#[test]
fn advice_names_the_factor_that_is_negative() {
    let [height, width] = ["height", "width"].map(|name| Dim::symbol(name) - 6);
    let mut sizes = Bindings::new();
    sizes.set(&Symbol::named("height"), 9).unwrap();
    sizes.set(&Symbol::named("width"), 3).unwrap();
    let advice = sizes.advise_on_sizes(&[&height * &width, height, width]);
    let expected = "`width` is 3, but the model needs at least 7";
    assert_eq!(advice.as_deref(), Some(expected));
}
