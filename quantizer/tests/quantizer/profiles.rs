//! Taking, saving and merging profiles, and the samples that they are taken on.

use tindra_ir::op::{BinaryOp, UnaryOp};
use tindra_ir::{Graph, Op, Tensor};
use tindra_quantizer::{Error, Outcome, Profile, QuantizeOptions, Quantizer};

use crate::net::{Interpreted, Net, Sample, edited, random, samples};

fn logarithm() -> Quantizer {
    let mut net = Net::new(&[]);
    let y = net.add("log", Op::Unary(UnaryOp::Log), &[net.x]);
    Quantizer::new(net.finish(y), Interpreted).unwrap()
}

fn vectors(rows: &[&[f32]]) -> Vec<Sample> {
    rows.iter()
        .map(|row| vec![("x", Tensor::vector(row.to_vec()))])
        .collect()
}

fn layer(weights: Tensor, op: BinaryOp) -> Graph {
    let mut net = Net::new(&[4]);
    let weights = net.constant(weights);
    let product = net.product("product", net.x, weights);
    let y = net.binary("y", op, product, net.x);
    net.finish(y)
}

fn quantizer() -> Quantizer {
    Quantizer::new(layer(random(0, &[4, 4]), BinaryOp::Add), Interpreted).unwrap()
}

#[test]
fn a_profile_accumulates_over_runs() {
    let profile = logarithm()
        .profile(&vectors(&[&[-1.0, 0.0, 2.0], &[0.0, 1.0, 3.0]]))
        .unwrap();
    let x = profile.tensor("x").unwrap();
    assert_eq!(
        (x.range(), x.count(), profile.samples()),
        (Some((-1.0, 3.0)), 6, 2)
    );
}

#[test]
fn numbers_that_are_not_finite_are_counted_apart() {
    let profile = logarithm()
        .profile(&vectors(&[&[-1.0, 0.0, 1.0], &[], &[2.0]]))
        .unwrap();
    let log = profile.tensor("log").unwrap();
    assert_eq!(
        (log.range(), log.count(), log.non_finite()),
        (Some((0.0, 2f32.ln())), 2, 2)
    );
    assert_eq!(Profile::from_json(&profile.to_json()), Ok(profile));
}

#[test]
fn a_profile_of_a_changed_graph_is_refused() {
    let (samples, weights) = (samples(&[4]), random(0, &[4, 4]));
    let profile = quantizer().profile(&samples).unwrap();
    assert!(
        quantizer()
            .quantize(&profile, &samples, &QuantizeOptions::new())
            .is_ok()
    );
    for changed in [
        layer(weights.clone(), BinaryOp::Sub),
        layer(edited(weights, |w| w[15] += 1e-6), BinaryOp::Add),
    ] {
        let changed = Quantizer::new(changed, Interpreted).unwrap();
        assert!(matches!(
            changed.quantize(&profile, &samples, &QuantizeOptions::new()),
            Err(Error::WrongGraph { .. })
        ));
        assert!(matches!(
            changed.profile(&samples).unwrap().merge(&profile),
            Err(Error::WrongGraph { .. })
        ));
    }
}

/// Three products, whose inputs have no names. `padding` puts so many nodes in front, which nothing
/// reads.
fn unnamed_chain(padding: usize) -> Graph {
    let mut net = Net::new(&[4]);
    for _ in 0..padding {
        net.builder.unary(UnaryOp::Abs, net.x).unwrap();
    }
    let mut x = net.x;
    for (seed, function) in [UnaryOp::Exp, UnaryOp::Tanh, UnaryOp::Neg]
        .into_iter()
        .enumerate()
    {
        let weights = net.constant(random(seed as u64, &[4, 4]));
        x = net.builder.unary(function, x).unwrap();
        x = net.product(&format!("product{seed}"), x, weights);
    }
    net.finish(x)
}

#[test]
fn a_profile_outlasts_changes_in_how_its_source_becomes_a_graph() {
    let samples = samples(&[4]);
    let [old, new] = [0, 3]
        .map(|padding| Quantizer::from_source(&b"model"[..], unnamed_chain(padding), Interpreted));
    let (old, new) = (old.unwrap(), new.unwrap());
    let (saved, fresh) = (
        old.profile(&samples).unwrap(),
        new.profile(&samples).unwrap(),
    );
    assert_eq!((saved.tensors().count(), fresh.tensors().count()), (7, 10));
    assert!(
        saved
            .tensors()
            .all(|(key, statistics)| fresh.tensor(key) == Some(statistics))
    );
    let [by_saved, by_fresh] =
        [&saved, &fresh].map(|profile| new.quantize(profile, &samples, &QuantizeOptions::new()));
    assert_eq!(by_saved.unwrap().1, by_fresh.unwrap().1);

    let other = Quantizer::from_source(&b"other"[..], unnamed_chain(0), Interpreted).unwrap();
    assert!(matches!(
        other.check_profile(&saved),
        Err(Error::WrongGraph { .. })
    ));
}

/// The file must never be written again: it stands for the profiles that users keep.
#[test]
fn a_stored_profile_of_version_1_is_accepted_whole() {
    let stored = Profile::from_json(include_str!("profile-1.json")).unwrap();
    let quantizer = Quantizer::new(unnamed_chain(0), Interpreted)
        .unwrap()
        .with_bins(256);
    let fresh = quantizer.profile(&samples(&[4])).unwrap();
    assert!(
        stored
            .tensors()
            .map(|(key, _)| key)
            .eq(fresh.tensors().map(|(key, _)| key))
    );
    let (_, report) = quantizer
        .quantize(&stored, &samples(&[4]), &QuantizeOptions::new())
        .unwrap();
    assert_eq!(
        report
            .layers()
            .iter()
            .map(|layer| layer.outcome())
            .collect::<Vec<_>>(),
        [Outcome::Int8; 3]
    );
}

#[test]
fn saved_profiles_merge_into_that_of_all_their_samples() {
    let mut all = samples(&[4]);
    all[3][0].1 = edited(random(9, &[2, 4]), |x| x[0] = 90.0);
    let [mut first, second] = [&all[..3], &all[3..]].map(|part| {
        Profile::from_json(&quantizer().profile(&part.to_vec()).unwrap().to_json()).unwrap()
    });
    first.merge(&second).unwrap();
    assert_eq!(first, quantizer().profile(&all).unwrap());
    let coarse = quantizer().with_bins(256).profile(&all).unwrap();
    assert!(
        coarse
            .tensors()
            .all(|(_, statistics)| statistics.histogram().count() <= 256)
    );
    assert!(
        first
            .merge(&coarse)
            .unwrap_err()
            .to_string()
            .contains("2048 and 256 bins")
    );
}

#[test]
fn a_damaged_profile_is_refused() {
    let json = quantizer().profile(&samples(&[4])).unwrap().to_json();
    for (damaged, words) in [
        (json.replace("\"version\":1", "\"version\":2"), "version 2"),
        (json.replace("\"bins\":2048", "\"bins\":0"), "0 bins"),
        (
            json.replace("\"histogram\":[", "\"histogram\":[1,"),
            "does not fit",
        ),
        (json.replace("\"range\":[-", "\"range\":[9"), "does not fit"),
        (json[..json.len() / 2].to_owned(), "not a whole profile"),
    ] {
        let error = Profile::from_json(&damaged).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_bad_sample_is_named() {
    let good = || ("x", random(0, &[1, 4]));
    for (sample, words) in [
        (
            vec![("y", good().1)],
            r#"input "x" is missing; it has ["y"]"#,
        ),
        (vec![good(), ("label", good().1)], r#"a further "label""#),
        (vec![("x", random(0, &[1, 5]))], "has shape [1, 5]"),
        (
            vec![("x", Tensor::from_vec(&[1, 4], vec![0.0f64; 4]).unwrap())],
            "has type f64",
        ),
        (
            vec![("x", edited(good().1, |x| x[2] = f32::NAN))],
            "element 2 is NaN",
        ),
        (
            vec![("x", edited(good().1, |x| x[3] = f32::NEG_INFINITY))],
            "element 3 is -inf",
        ),
    ] {
        let error = quantizer()
            .profile(&vec![vec![good()], sample])
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with("sample \"1\": ") && error.contains(words),
            "{error}"
        );
    }
    assert!(matches!(
        quantizer().profile(&Vec::<Sample>::new()),
        Err(Error::Settings(_))
    ));
}
