//! XML, XSD and XSLT without a fleet, beside `xmllint` and `xsltproc`.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;
use wvm_author::{BundleFiles, Own, Trial};
use wvm_schemas::{Reason, Rejection};

use crate::harness::*;

pub fn schema(attributes: &str, body: &str) -> String {
    format!(r#"<xs:schema xmlns:xs="http://www.w3.org/2001/XMLSchema" {attributes}>{body}</xs:schema>"#)
}

pub fn stylesheet(body: &str) -> String {
    format!(
        r#"<xsl:stylesheet version="1.0" xmlns:xsl="http://www.w3.org/1999/XSL/Transform" xmlns:n="urn:n">{body}</xsl:stylesheet>"#
    )
}

/// A bundle called `b`, and a runtime to try it on.
struct Desk(TempDir, tokio::runtime::Runtime);

impl Desk {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap(), tokio::runtime::Runtime::new().unwrap())
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn bundle(&self, text: &str) -> Result<BundleFiles, String> {
        self.write("schema.toml", format!("name = \"b\"\n{text}"));
        BundleFiles::load(self.0.path(), Own::Skip).map_err(|why| format!("{why:#}"))
    }

    fn trial(&self, text: &str) -> Trial {
        Trial::new(vec![self.bundle(text).unwrap_or_else(|why| panic!("{why}"))]).unwrap()
    }

    /// The data, or null if it is dropped.
    fn read(&self, trial: &mut Trial, (schema, xml): (&str, &str)) -> Result<Value, Rejection> {
        let mut event = trial.event("t", xml.into());
        event.attributes.extend([
            ("datacontenttype".into(), json!("text/xml")),
            ("dataschema".into(), json!(format!("wvm:schema/{schema}"))),
        ]);
        self.1.block_on(Box::pin(trial.read(event))).map(|event| event.map(|it| it.data).unwrap_or_default())
    }

    fn run(&self, program: &Path, args: &[&str]) -> Output {
        wvm(Command::new(program).args(args).current_dir(self.0.path()))
    }
}

/// Cases are parted by empty lines. Each has a schema's body or a stylesheet's, and then a document on each line.
fn cases(name: &str) -> Vec<(String, Vec<String>)> {
    let text = fs::read_to_string(in_repository("tests/e2e/cases").join(name)).unwrap();
    let case = |case: &str| {
        let (head, documents) = case.split_once("\n--\n").unwrap();
        (head.to_owned(), documents.lines().map(str::to_owned).collect())
    };
    text.split("\n\n").map(case).collect()
}

/// The documents on which the two differ, and how many of all are valid.
fn compare(desk: &Desk, xmllint: &Path, documents: &[String]) -> (Vec<String>, usize) {
    let mut trial = desk.trial("schema = \"s.xsd\"");
    let names: Vec<String> = (0..documents.len()).map(|number| format!("{number}.xml")).collect();
    names.iter().zip(documents).for_each(|(name, text)| desk.write(name, text));
    let flags = ["--nonet", "--noout", "--schema", "s.xsd"].into_iter();
    let said = desk.run(xmllint, &Vec::from_iter(flags.chain(names.iter().map(String::as_str)))).stderr;
    assert!(!said.contains("failed to compile"), "{said}");
    let is_valid = |name: &String| said.lines().any(|line| line == format!("{name} validates"));
    let differences = names.iter().zip(documents).filter_map(|(name, text)| {
        let ours = desk.read(&mut trial, ("b", text));
        (ours.is_ok() != is_valid(name)).then(|| format!("{text}: {ours:?}"))
    });
    (differences.collect(), names.iter().filter(|name| is_valid(name)).count())
}

const XSI: &str =
    r#"xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xmlns:xs="http://www.w3.org/2001/XMLSchema""#;

#[test]
fn structures_are_judged_as_xmllint_judges_them() {
    let (Some(xmllint), desk) = (program(&["xmllint"]), Desk::new()) else { return };
    desk.write("included.xsd", schema("", r#"<xs:simpleType name="small"><xs:restriction base="xs:byte"/></xs:simpleType><xs:element name="in" type="small"/>"#));
    desk.write(
        "imported.xsd",
        schema(
            r#"targetNamespace="urn:o""#,
            r#"<xs:element name="far" type="xs:boolean"/><xs:attribute name="at" type="xs:int"/>"#,
        ),
    );
    let mut differences = Vec::new();
    for (head, documents) in cases("xsd.txt") {
        let (attributes, body) = head.split_at(head.find('<').unwrap());
        desk.write("s.xsd", schema(attributes, body));
        let (found, valid) =
            compare(&desk, &xmllint, &Vec::from_iter(documents.iter().map(|it| it.replace("XSI", XSI))));
        assert!(0 < valid && valid < documents.len(), "all documents fare alike with {head}");
        differences.extend(found);
    }
    assert!(differences.is_empty(), "{differences:#?}");
}

#[test]
fn values_are_judged_as_xmllint_judges_them() {
    let (Some(xmllint), desk) = (program(&["xmllint"]), Desk::new()) else { return };
    let mut differences = Vec::new();
    for (types, values) in cases("values.txt") {
        for line in types.lines() {
            let (base, facets) = line.split_once(' ').unwrap_or((line, ""));
            let kind =
                format!(r#"<xs:simpleType><xs:restriction base="xs:{base}">{facets}</xs:restriction></xs:simpleType>"#);
            desk.write("s.xsd", schema("", &format!("<xs:element name=\"r\">{kind}</xs:element>")));
            let documents =
                Vec::from_iter(values.iter().flat_map(|line| line.split('|')).map(|it| format!("<r>{it}</r>")));
            differences.extend(compare(&desk, &xmllint, &documents).0.into_iter().map(|it| format!("{line} {it}")));
        }
    }
    // There libxml2 is laxer than the standard: it passes over stray characters, and takes an empty list.
    differences.retain(|it| !it.contains("is not a valid base64Binary") && !it.starts_with("NMTOKENS <r></r>"));
    assert!(differences.is_empty(), "{differences:#?}");
}

#[test]
fn seeded_content_models_are_judged_as_xmllint_judges_them() {
    use rand::{RngExt as _, SeedableRng as _, rngs::StdRng, seq::IndexedRandom as _};
    /// Each name comes once, so that the model is one that XML Schema allows. Gives a way through it too.
    fn model(random: &mut StdRng, names: &mut impl Iterator<Item = char>, depth: u32) -> (String, String) {
        let (least, most) = *[(1, "1"), (1, "1"), (0, "1"), (0, "unbounded"), (1, "unbounded"), (2, "3")]
            [..if depth == 0 { 6 } else { 5 }]
            .choose(random)
            .unwrap();
        let counts = format!("minOccurs=\"{least}\" maxOccurs=\"{most}\"");
        if depth == 0 {
            let name = names.next().unwrap();
            return (format!("<xs:element name=\"{name}\" {counts}/>"), name.to_string().repeat(least.max(1)));
        }
        let tag = if random.random() { "sequence" } else { "choice" };
        let (inner, ways): (String, Vec<String>) = (0..2).map(|_| model(random, names, depth - 1)).unzip();
        (
            format!("<xs:{tag} {counts}>{inner}</xs:{tag}>"),
            if tag == "choice" { ways[0].clone() } else { ways.concat() },
        )
    }
    let (Some(xmllint), desk) = (program(&["xmllint"]), Desk::new()) else { return };
    for seed in 0..40 {
        let random = &mut StdRng::seed_from_u64(seed);
        let (body, way) = model(random, &mut ('a'..), 2);
        desk.write(
            "s.xsd",
            schema("", &format!("<xs:element name=\"r\"><xs:complexType>{body}</xs:complexType></xs:element>")),
        );
        let vary = |_| {
            let mut names: Vec<char> = way.repeat(random.random_range(1..3)).chars().collect();
            let (at, other) = (random.random_range(0..names.len()), random.random_range('a'..='d'));
            names.splice(at..at + random.random_range(0..2), random.random::<bool>().then_some(other));
            format!("<r>{}</r>", String::from_iter(names.iter().map(|name| format!("<{name}/>"))))
        };
        assert_eq!(compare(&desk, &xmllint, &Vec::from_iter((0..25).map(vary))).0, [""; 0], "seed {seed}: {body}");
    }
}

#[test]
fn stylesheets_give_what_xsltproc_gives() {
    let (Some(xsltproc), desk) = (program(&["xsltproc"]), Desk::new()) else { return };
    let example = |name: &str| fs::read_to_string(in_repository("agents/examples/method-calls").join(name)).unwrap();
    let call = example("event.xml").split("body>").nth(1).unwrap().trim_end_matches("</").to_owned();
    let mut all: Vec<_> =
        cases("xslt.txt").into_iter().map(|(body, documents)| (stylesheet(&body), documents)).collect();
    all.push((example("call/job.xsl"), vec![call.replace("set_status", "other"), call]));
    let bundle = |(number, (text, _)): (usize, &(String, _))| {
        desk.write(&format!("{number}.xsl"), text);
        desk.bundle(&format!("revision = {}\nxslt = \"{number}.xsl\"", number + 2))
            .unwrap_or_else(|why| panic!("{text}\n{why}"))
    };
    let mut trial = Trial::new(all.iter().enumerate().map(bundle).chain([desk.bundle("").unwrap()]).collect()).unwrap();
    let mut differences = Vec::new();
    for (number, (text, documents)) in all.iter().enumerate() {
        for document in documents {
            desk.write("d.xml", document);
            let output = desk.run(&xsltproc, &["--nonet", &format!("{number}.xsl"), "d.xml"]).code(0).stdout.clone();
            let theirs = match output.as_str() {
                "" => Value::Null,
                _ if text.contains("method=\"text\"") => output.into(),
                _ => desk.read(&mut trial, ("b/1", &output)).unwrap(),
            };
            let ours = desk.read(&mut trial, (&format!("b/{}", number + 2), document));
            differences.extend(
                (ours.as_ref() != Ok(&theirs))
                    .then(|| format!("case {number}, {document}:\n{:?}\n{theirs}", ours.map(|it| it.to_string()))),
            );
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn what_would_not_be_run_or_enforced_is_refused_with_its_place() {
    let desk = Desk::new();
    let template = |body: &str| format!("<xsl:template match=\"/\">{body}</xsl:template>");
    for (body, said) in [
        (
            template("<xsl:for-each select=\"a\">\n<xsl:sort lang=\"sv\"/></xsl:for-each>"),
            "s.xsl:2:1: `lang` on xsl:sort is not supported",
        ),
        (template("<xsl:value-of select=\"namespace::*\"/>"), "the axis `namespace`"),
        (template("<xsl:value-of select=\"format-number (1, '0')\"/>"), "format-number()"),
        (template("<a b=\"{document('/etc/hostname')}\"/>"), "document()"),
        (template("<xsl:value-of select=\"$v\"/>"), "no variable `$v`"),
        (template("<xsl:number/>"), "xsl:number"),
        (template("<xsl:value-of select=\"x:a\"/>"), "prefix"),
        (template("<xsl:value-of select=\"a[\"/>"), "XPath"),
        (template("<xsl:call-template name=\"t\"/>"), "no template `t`"),
        (template("<xsl:when test=\"a\"/>"), "cannot stand here"),
        ("<xsl:template match=\"../a\"/>".into(), "a pattern is"),
        ("<xsl:import href=\"o.xsl\"/>".into(), "xsl:import"),
        ("<xsl:output method=\"html\"/>".into(), "html"),
    ] {
        desk.write("s.xsl", stylesheet(&body));
        has(&json!(desk.bundle("xslt = \"s.xsl\"").err()), said);
    }
    let simple = |body: &str| format!("<xs:simpleType name=\"t\">{body}</xs:simpleType>");
    let complex = |body: &str| format!("<xs:complexType name=\"t\">{body}</xs:complexType>");
    for (body, said) in [
        ("<xs:element name=\"r\"><xs:unique name=\"u\"/></xs:element>".into(), "xs:unique is not supported"),
        ("<xs:element name=\"r\" type=\"xs:strng\"/>".into(), "did you mean `string`?"),
        ("<xs:import schemaLocation=\"http://127.0.0.1:1/x.xsd\"/>".into(), "never fetched"),
        (complex("<xs:sequence minoccurs=\"0\"/>"), "did you mean `minOccurs`?"),
        (complex("<xs:sequence maxOccurs=\"9999\"><xs:any maxOccurs=\"9999\"/></xs:sequence>"), "unbounded"),
        (
            complex("<xs:group ref=\"g\"/>")
                + "<xs:group name=\"g\"><xs:choice><xs:group ref=\"g\"/></xs:choice></xs:group>",
            "refers to itself",
        ),
        (simple("<xs:restriction base=\"t\"/>"), "made from itself"),
        (
            simple("<xs:restriction base=\"xs:duration\"><xs:maxInclusive value=\"P1D\"/></xs:restriction>"),
            "not supported",
        ),
        (simple("<xs:restriction base=\"xs:string\"><xs:pattern value=\"a)|(b\"/></xs:restriction>"), "cannot be used"),
    ] {
        desk.write("s.xsd", schema("", &body));
        has(&json!(desk.bundle("schema = \"s.xsd\"").err()), said);
    }
}

#[test]
fn xml_as_programs_write_it_reads_as_the_plain_form_does() {
    let (desk, dir) = (Desk::new(), in_repository("agents/examples/method-calls"));
    let plain = fs::read_to_string(dir.join("event.xml")).unwrap().replace(">scheduler<", ">planificateur d'été<");
    let declared = |encoding: &str| plain.replace("UTF-8", encoding);
    let prefixed = plain
        .replace("</", "\0")
        .replace('<', "<e:")
        .replace('\0', "</e:")
        .replace("<e:?", "<?")
        .replace("xmlns=", "xmlns:e=");
    let forms: [Vec<u8>; 9] = [
        format!("\u{feff}{}", plain.replace('\n', "\r\n")).into(),
        format!("\u{feff}{}", declared("utf-16")).encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("\u{feff}{}", declared("UTF-16")).encode_utf16().flat_map(u16::to_be_bytes).collect(),
        declared("utf-16").into(),
        declared("ISO-8859-1").chars().map(|c| c as u8).collect(),
        prefixed.into(),
        plain.replace("été", "<![CDATA[é]]><!-- t --><?pi?>&#116;é").replace(">7<", "> 7\n<").into(),
        plain
            .replace("<event", "<!DOCTYPE event SYSTEM \"event.dtd\" [<!ENTITY s \"été\">]><event")
            .replace("'été", "'&s;")
            .into(),
        plain.into(),
    ];
    desk.write("schema.toml", "name = \"call\"\nschema = \"call.xsd\"\n");
    desk.write("call.xsd", fs::read(dir.join("call/call.xsd")).unwrap());
    let params = json!([{"@name": "job_id", "int": 7}, {"@name": "status", "string": "failed"}, {"@name": "seconds", "float": 1.5}]);
    let call = json!({"class": "Scheduler", "method": "set_status", "param": params});
    for form in forms {
        desk.write("e.xml", &form);
        let tried =
            desk.run(WVM.as_ref(), &["schema", "try", "e.xml", dir.join("envelope").to_str().unwrap(), ".", "--json"]);
        let expected =
            json!({"program": "planificateur d'été", "sent": "2030-01-31T08:00:00Z", "body": {"methodCall": call}});
        assert_eq!(tried.code(0).json()["event"]["data"], expected, "{}", String::from_utf8_lossy(&form));
    }
}

#[test]
fn external_entities_are_never_loaded_and_expansion_and_depth_are_bounded() {
    let desk = Desk::new();
    let mut trial = desk.trial("");
    let laughs =
        String::from_iter((1..12).map(|n| format!("<!ENTITY e{n} \"{}\">", format!("&e{};", n - 1).repeat(10))));
    for (xml, said) in [
        (
            format!("<!DOCTYPE r [<!ENTITY x SYSTEM \"file://{}/schema.toml\">]><r>&x;</r>", desk.0.path().display()),
            "never loaded",
        ),
        (format!("<!DOCTYPE r [<!ENTITY e0 \"ha\">{laughs}]><r>&e11;</r>"), "name another"),
        (format!("<!DOCTYPE r [<!ENTITY e \"{}\">]><r>{}</r>", "ha".repeat(5000), "&e;".repeat(5000)), "expansion"),
        (format!("<!DOCTYPE r [<!ENTITY e0 \"\">{laughs}]><r>&e11;</r>"), "name another"),
        ("<!DOCTYPE r SYSTEM \"r.dtd\"><r>&outside;</r>".into(), "outside"),
        ("<a>".repeat(5000) + &"</a>".repeat(5000), "depth of 40"),
        ("<a>\n<b></a>".into(), "2:"),
    ] {
        let rejection = desk.read(&mut trial, ("b", &xml)).unwrap_err();
        assert!(rejection.reason == Reason::Malformed && rejection.error.contains(said), "{rejection}");
    }
}

#[test]
fn parts_are_found_by_path_and_tag_and_a_stylesheet_sees_them_as_they_have_become() {
    let desk = Desk::new();
    desk.write("s.xsl", stylesheet("<xsl:template match=\"/\"><xsl:copy-of select=\".\"/></xsl:template>"));
    let bundles = [
        "xslt = \"s.xsl\"",
        "revision = 2\npaths = \"/r/login\"\nremove = \"password\"",
        "revision = 3\ntags = \"ping\"\ndrop = \"true\"",
    ];
    let mut trial = Trial::new(bundles.map(|text| desk.bundle(text).unwrap()).into()).unwrap();
    let login = "<login><user>a&lt;n</user><password>p</password></login>";
    let read = desk.read(&mut trial, ("b/1", &format!("<r>{login}<ping/><old>{login}<ping/></old></r>")));
    assert_eq!(read, Ok(json!({"login": {"user": "a<n"}, "old": {"login": {"user": "a<n", "password": "p"}}})));
    assert_eq!(desk.read(&mut trial, ("b/1", "<r><ping/></r>")), Ok(Value::Null));
}
