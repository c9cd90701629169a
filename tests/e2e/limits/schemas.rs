//! Bundles, the events that name them, and artifacts.

use std::{io::Write as _, net::TcpStream};

use wvm::local::free_port;
use wvm_registry::oci::{self, Artifact, Layer};

use super::*;
use crate::{registry::registry, xml::schema};

fn add(trial: &Trial, name: &str, keys: &str) -> Tried {
    trial.write(&format!("{name}/schema.toml"), &format!("name = '{name}'\n{keys}"));
    trial.order(&["schema", "add", name])
}

#[test]
fn one_bundle() {
    let trial = Trial::of(&["a"], "");
    trial.both("4 MiB", (limits::BUNDLE_BYTES - KIB, 100 * MIB), |n| {
        trial.write("b/s.json", &json!({"description": x(n)}).to_string());
        add(&trial, "b", "schema = 's.json'")
    });
    trial.both("128", (limits::BUNDLE_FILES - 2, 3000), |n| {
        (0..n).for_each(|it| drop(trial.write(&format!("b/{it}.json"), "{}")));
        let all = Value::from_iter((0..n).map(|it| json!({"$ref": format!("{it}.json")})));
        trial.write("b/s.json", &json!({"allOf": all}).to_string());
        add(&trial, "b", "schema = 's.json'")
    });
    let xsd = |content: String, more: String| {
        let top = format!("<xs:element name='e'><xs:complexType>{content}</xs:complexType></xs:element>");
        trial.write("b/s.xsd", &schema("", &(top + &more)));
        add(&trial, "b", "schema = 's.xsd'")
    };
    trial.both("200000", (6, 30_000), |n| {
        let elements = each(n, "", |it| format!("<xs:element name='e{it}' minOccurs='30000' maxOccurs='30000'/>"));
        xsd(format!("<xs:sequence>{elements}</xs:sequence>"), String::new())
    });
    trial.both("64", (limits::SCHEMA_DEPTH as usize - 4, 20_000), |n| {
        let base = |it| if it + 1 == n { "xs:int".into() } else { format!("t{}", it + 1) };
        let kind = |it| format!("<xs:simpleType name='t{it}'><xs:restriction base='{}'/></xs:simpleType>", base(it));
        xsd("<xs:attribute name='a' type='t0'/>".into(), each(n, "", kind))
    });
}

#[test]
fn one_event() {
    let address = free_port().unwrap();
    let trial = Trial::of(&["a"], &format!("[[listener]]\nlisten = 'tcp://{address}'"));
    let post = |xml: String| trial.try_ingest("application/xml", &xml);
    add(&trial, "r", "tags = 'r'").and(add(&trial, "p", "tags = 'p'")).unwrap();
    trial.both("40", (limits::XML_DEPTH as usize, 8000), |n| {
        post(format!("<r>{}{}</r>", "<a>".repeat(n - 1), "</a>".repeat(n - 1)))
    });
    trial.both("Entity expansion", (60, 10_000), |n| {
        post(format!("<!DOCTYPE r [<!ENTITY e '{}'>]><r>{}</r>", x(KIB), "&e;".repeat(n)))
    });
    trial.both("1000", (limits::EVENT_PARTS, 10_000), |n| post(format!("<r>{}</r>", "<p/>".repeat(n - 1))));
    add(&trial, "t", "tags = 't'\ntable = { t = '' }\nremember = { t = '${ table.t + data }' }").unwrap();
    trial.both("64 KiB", (1, 2), |n| post(format!("<t>{}</t>", x(n * 30_000 + 3000))));

    trial.both("64 KiB", (limits::EVENT_BYTES - 500, 100 * MIB), |n| {
        let seen = || (trial.events("line").len(), trial.dead_letters().len());
        let before = seen();
        TcpStream::connect(address).unwrap().write_all((x(n) + "\n").as_bytes()).unwrap();
        let after = until("the line", || Some(seen()).filter(|it| *it != before));
        if after.0 > before.0 { Ok(()) } else { Err(trial.dead_letters().pop().unwrap()["error"].to_string()) }
    });
}

#[test]
#[ignore = "xtask/limits runs it"]
fn bundles() {
    let trial = Trial::of(&["a"], "");
    let post = |tags: std::ops::Range<usize>| {
        let inner = String::from_iter(tags.map(|it| format!("<t{it}/>")));
        trial.try_ingest("application/xml", &format!("<t0>{inner}</t0>"))
    };
    trial.fill("1000", (limits::SCHEMAS, 1200), async |it| add(&trial, &format!("b{it}"), &format!("tags = 't{it}'")));
    trial.both("32 bundles", (limits::EVENT_BUNDLES, 900), |n| post(1..n));
    // More than are kept compiled. That they are compiled makes no more room in an event.
    (0..limits::SCHEMAS).for_each(|it| post(it..it + 1).unwrap());
    trial.both("32 bundles", (limits::EVENT_BUNDLES, 200), |n| post(limits::SCHEMAS + 1 - n..limits::SCHEMAS));
}

#[test]
#[ignore = "xtask/limits runs it"]
fn dead_letters() {
    let trial = Trial::of(&["a"], "");
    trial.both("kept 10", (1000, 5000), |n| {
        (0..n).for_each(|_| drop(trial.try_ingest("application/xml", &format!("<r>{}</r>", x(60 * KIB)))));
        all_of(n, trial.count("a", "SELECT count(*) FROM dead_letters").unwrap() as usize)
    });
}

#[test]
#[ignore = "xtask/limits runs it"]
fn an_artifact() {
    let trial = Trial::offline();
    let Some((_registry, address)) = registry(&trial, "") else { return };
    wvm_fleet::tls::install_provider();
    let pull = |files: usize, bytes: usize| {
        let (reference, entry) = (format!("oci://{address}/w:{files}-{bytes}"), Some("0".to_owned()));
        let layer = |it: usize| Layer {
            name: Some(it.to_string()),
            media_type: "text/plain".into(),
            bytes: vec![b'x'; bytes].into(),
        };
        let artifact = Artifact { entry, layers: (0..files).map(layer).collect() };
        trial.runtime.block_on(oci::push(&reference.parse().unwrap(), artifact)).unwrap();
        trial.order(&["pull", &reference, &format!("{files}-{bytes}")])
    };
    trial.both("1024", (limits::ARTIFACT_FILES, 2000), |n| pull(n, 1));
    trial.both("64 MiB", (limits::MODULE_BYTES, 200 * MIB), |n| pull(1, n));
    trial.both("128 MiB", (8, 40), |n| pull(n, 16 * MIB));
}
