//! Events that name their schemas, on real daemons.

use std::{fs, process::Command};

use serde_json::{Value, json};

use crate::harness::*;

fn example(path: &str) -> String {
    in_repository("agents/examples/method-calls").join(path).to_str().unwrap().to_owned()
}

fn post(fleet: &TestFleet, host: &str, headers: &str, body: &str) -> Value {
    let host = fleet.host(host);
    let headers = format!("Authorization: Bearer {}\r\n{headers}", host.ingest_token);
    let (status, answer) = http(&host.ingest, "POST /v1/events", &headers, body).unwrap();
    assert_eq!(status, 200, "{answer}");
    serde_json::from_str(&answer).unwrap()
}

fn post_xml(fleet: &TestFleet, host: &str, body: &str) -> Value {
    post(fleet, host, "Content-Type: application/xml\r\n", body)
}

fn post_json(fleet: &TestFleet, schema: &str, events: &[(&str, Value)]) -> Value {
    let event = |(id, data): &(&str, Value)| json!({"specversion": "1.0", "id": id, "source": "/t", "type": "t", "dataschema": schema, "data": data});
    post(fleet, "a", "", &Value::from_iter(events.iter().map(event)).to_string())
}

fn data(events: Vec<Value>) -> Value {
    events.iter().map(|event| event["data"].clone()).collect()
}

#[test]
fn method_calls_are_dead_letters_until_their_bundle_is_added_on_another_host_and_then_trip_a_rule() {
    let Some(python) = program(&["python3"]) else { return };
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    fleet.wvm(&["apply", &example("")]).code(0);
    fleet.wvm(&["schema", "add", &example("envelope"), "--via", "b"]).code(0).says("tags found  event");
    let a = fleet.host("a");
    wvm(Command::new(python).args([&example("scheduler.py"), &a.ingest, &a.ingest_token])).code(0);

    let letters = fleet.dead_letters();
    assert_eq!(Vec::from_iter(letters.iter().map(|it| &it["reason"])), ["unknown"; 4]);
    has(&letters[0]["place"], "/event/body/methodCall (2:");
    has(&letters[0]["error"], "urn:example:method-call");
    assert_eq!((fleet.events("wvm.schema.unknown").len(), fleet.events("wvm.dead-letter").len()), (1, 4));
    fleet.wvm(&["events", "--replay"]).code(1).says("4 still dead");

    fleet.wvm(&["schema", "add", &example("call"), "--via", "c"]).code(0).says("methodCall");
    fleet.wvm(&["events", "--replay", "--via", "b"]).code(0).says("2 taken, 2 dropped");
    let events = fleet.events("job.status");
    assert_eq!(
        Value::from_iter(events.iter().map(|it| json!([it["program"], it["jobstatus"], it["data"]["body"]]))),
        json!([
            ["scheduler", "done", {"job": {"@number": "2", "id": "6", "status": "done"}}],
            ["scheduler", "failed", {"job": {"@number": "4", "id": "7", "status": "failed"}}],
        ])
    );
    assert_eq!(fleet.first_run()["status"], "succeeded");
    assert_eq!((fleet.read("a/data/failed-jobs").as_str(), fleet.dead_letters().len()), ("7\n", 0));

    let wrong = fs::read_to_string(example("event.xml")).unwrap().replace(">7<", ">seven<");
    assert_eq!(
        post_xml(&fleet, "b", &wrong)["last"],
        json!({"reason": "invalid", "place": "/event/body/methodCall/param/int (9:28)", "error": "\"seven\" is not a valid long"})
    );
    fleet.wvm(&["schema", "show", "method-call", "--via", "a"]).code(0).says("job.xsl").says("xs:complexType");
    fleet.wvm(&["schema", "rm", "method-call"]).code(0);
    assert_eq!(fleet.wvm(&["schema", "ls", "--json"]).json()["schemas"].as_array().unwrap().len(), 1);
    assert_eq!(post_xml(&fleet, "b", &wrong)["last"]["reason"], "unknown");
}

#[test]
fn a_bundle_is_fetched_once_when_it_is_needed_and_outlives_the_host_that_it_was_added_on() {
    let names = ["a", "b", "c", "d", "e"];
    let fleet = TestFleet::of(&names, "");
    fleet.add_schema("ping", "tags = \"ping\"");
    let lazy = names[1..].iter().find(|host| !fleet.log(host).contains("fetched a module")).unwrap();
    fleet.kill("a");
    (0..3).for_each(|_| assert_eq!(post_xml(&fleet, lazy, "<ping/>"), json!({"accepted": 1})));
    assert_eq!(["fetched a module", "compiled a bundle"].map(|text| fleet.log(lazy).matches(text).count()), [1, 1]);
}

#[test]
fn json_parts_are_found_by_schema_path_and_tag_and_a_url_is_never_fetched() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.write("order/order.json", r#"{"$id": "https://example.invalid/s/order.json", "required": ["id"], "properties": {"id": {"$ref": "lib/id.json"}}}"#);
    fleet.write("order/lib/id.json", r#"{"type": "integer"}"#);
    fleet.add_schema(
        "order",
        "schema = \"order.json\"\nremove = \"lines/secret\"\npromote = { orderid = \"${ data.id }\" }",
    );
    fleet.write("line/line.json", r#"{"required": ["n"]}"#);
    fleet.add_schema(
        "line",
        "schema = \"line.json\"\npaths = \"/lines\"\ndrop = \"data.n == 0\"\nset = { twice = \"${ data.n * 2 }\" }",
    );
    fleet.add_schema("card", "tags = \"card\"\ndata = \"hidden\"");
    fleet.add_schema("note", "uris = \"urn:note\"\ndata = \"${ data.text }\"");

    let lines = json!([{"n": 0}, {"n": 2, "secret": 1}]);
    let order = json!({"id": 1, "lines": lines, "pay": {"card": 4111}, "x": {"$schema": "urn:note", "text": "hi"}});
    let events = [("1", order), ("2", json!({"id": "one"})), ("3", json!({"id": 3, "lines": [{}]}))];
    assert_eq!(post_json(&fleet, "https://example.invalid/s/order.json", &events)["dead"], 2);
    let taken = fleet.events("t");
    assert_eq!(taken[0]["orderid"], 1);
    assert_eq!(data(taken), json!([{"id": 1, "lines": [{"n": 2, "twice": 4}], "pay": {"card": "hidden"}, "x": "hi"}]));
    assert_eq!(Vec::from_iter(fleet.dead_letters().iter().map(|it| &it["place"])), ["/id", "/lines"]);

    let branch = |op: &str| json!({"properties": {"arg": {"$ref": "#"}, "op": {"const": op}}, "required": ["op"], "type": "object"});
    fleet.write("sum/sum.json", &json!({"oneOf": [branch("neg"), branch("abs"), {"type": "number"}]}).to_string());
    fleet.add_schema("sum", "schema = \"sum.json\"");
    let deep = (0..40).fold(json!("x"), |arg, _| json!({"op": "abs", "arg": arg}));
    assert_eq!(post_json(&fleet, "wvm:schema/sum", &[("5", deep)])["last"]["reason"], "invalid");

    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/schema.json", server.local_addr().unwrap());
    assert_eq!(post_json(&fleet, &url, &[("4", json!({}))])["last"]["reason"], "unknown");
    fleet.write("order/order.json", &json!({"$ref": url}).to_string());
    fleet.wvm(&["schema", "add", "order"]).code(2).says("never fetched");
    server.set_nonblocking(true).unwrap();
    assert!(server.accept().is_err());
}

#[test]
fn a_table_counts_each_event_once_across_repeats_failures_restarts_and_additions_and_revisions_stand_side_by_side() {
    let mut fleet = TestFleet::of(&["a"], "");
    let counter = "table = { n = 0 }\nremember = { n = \"${ table.n + 1 }\" }\ndata = \"${ [table.n, data.x] }\"";
    fleet.add_schema("counter", counter);
    let send = |fleet: &TestFleet, id: &str, data: Value| post_json(fleet, "wvm:schema/counter", &[(id, data)]);
    send(&fleet, "1", json!({"x": "a"}));
    send(&fleet, "1", json!({"x": "a"}));
    assert_eq!(send(&fleet, "2", json!({}))["last"]["reason"], "processor");
    fleet.kill("a");
    fleet.start("a");
    fleet.add_schema("counter", counter);
    send(&fleet, "2", json!({"x": "b"}));
    fleet.add_schema("counter", "revision = 2\ndata = \"second\"");
    send(&fleet, "3", json!({}));
    post_json(&fleet, "wvm:schema/counter/1", &[("4", json!({"x": "c"}))]);
    assert_eq!(data(fleet.events("t")), json!([[1, "a"], [2, "b"], "second", [3, "c"]]));
    assert!(fleet.dead_letters().is_empty());

    fleet.add_schema("one", "tags = \"x\"");
    fleet.write("two/schema.toml", "name = \"two\"\ntags = \"x\"");
    fleet.wvm(&["schema", "add", "two"]).code(2).says("one/1 covers the tag x already");
}

#[test]
fn a_stylesheet_that_spins_or_swells_costs_one_event() {
    let fleet = TestFleet::of(&["a"], "");
    let again = r#"<xsl:call-template name="t"><xsl:with-param name="s" select="concat($s, substring($s, 1, /x/@grow))"/><xsl:with-param name="n" select="$n - 1"/></xsl:call-template>"#;
    let templates = format!(
        r#"<xsl:template match="/" name="t"><xsl:param name="s" select="'a'"/><xsl:param name="n" select="/x/@n"/>
        <xsl:if test="$n > 0">{again}{again}</xsl:if><xsl:if test="/x/@n = 0"><fine/></xsl:if></xsl:template>"#
    );
    fleet.write("x/x.xsl", &crate::xml::stylesheet(&templates));
    fleet.add_schema("x", "tags = \"x\"\nxslt = \"x.xsl\"");
    has(&post_xml(&fleet, "a", r#"<x n="60" grow="0"/>"#)["last"]["error"], "limit of 4000000 steps");
    has(&post_xml(&fleet, "a", r#"<x n="6000" grow="0"/>"#)["last"]["error"], "400 instructions deep");
    assert_eq!(post_xml(&fleet, "a", r#"<x n="60" grow="9999999999"/>"#)["last"]["reason"], "processor");
    assert_eq!(post_xml(&fleet, "a", r#"<x n="0"/>"#), json!({"accepted": 1}));
}

#[test]
fn a_probe_sends_a_kind_of_event_that_no_host_has_seen() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.write("a/data/log.xml", "");
    let probe = "[[probe]]\nid = \"p\"\ncall = \"files.follow:data/log.xml\"\nevery = \"50ms\"\nparse = \"xml\"";
    let rule = "[[rule]]\nid = \"r\"\nfrom = \"p\"\nwhen = \"event.data.used > 90\"\nkey = \"event.data.used\"\nemit = { type = \"full\", data = \"${ event.data }\" }";
    fleet.write("gauge.toml", &format!("name = \"g\"\non = \"a\"\n{probe}\n{rule}"));
    fleet.wvm(&["apply", "gauge.toml"]).code(0);
    let append = |line: &str| {
        let mut log = fs::File::options().append(true).open(fleet.path("a/data/log.xml")).unwrap();
        std::io::Write::write_all(&mut log, line.as_bytes()).unwrap();
    };
    append("<disk><used>95</used></disk>\n");
    wait_for("the dead letter", || fleet.dead_letters().len() == 1);
    let disk = r#"<xs:element name="disk"><xs:complexType><xs:all><xs:element name="used" type="xs:int"/></xs:all></xs:complexType></xs:element>"#;
    fleet.write("disk/disk.xsd", &crate::xml::schema("", disk));
    fleet.add_schema("disk", "schema = \"disk.xsd\"");
    fleet.wvm(&["events", "--replay"]).code(0);
    append("<disk><used>5</used></disk>\n<disk><used>99</used></disk>\n");
    wait_for("the rule", || data(fleet.events("full")) == json!([{"used": 95}, {"used": 99}]));
}

#[test]
fn a_bundle_cannot_carry_events_into_or_out_of_a_topic_that_its_signer_is_not_granted() {
    let fleet = TestFleet::of(&["a"], "[adapters.events.topics]\naudit = 'audit'");
    let guest = person(&fleet, "guest", "oncall");
    fleet.write("in/schema.toml", "name = \"in\"\npromote = { type = \"audit\" }");
    guest(&["schema", "add", "in"]).code(0);
    guest(&["emit", "t", "--schema", "wvm:schema/in"]).code(2).says("events.publish:audit");
    fleet.wvm(&["emit", "audit", "--schema", "wvm:schema/in"]).code(2).says("events.subscribe:audit");
    assert_eq!(guest(&["events", "--dead", "--json"]).json()["letters"].as_array().unwrap().len(), 1);
}

#[test]
fn dead_letters_are_bounded_and_the_oldest_go() {
    let fleet = TestFleet::of(&["a"], "");
    let ids: Vec<String> = (0..10_003).map(|id| id.to_string()).collect();
    assert_eq!(
        post_json(&fleet, "urn:none", &Vec::from_iter(ids.iter().map(|id| (id.as_str(), json!(1)))))["dead"],
        10_003
    );
    let listed = fleet.wvm(&["events", "--dead", "--limit", "20000", "--json"]).json();
    assert_eq!(
        (listed["letters"].as_array().unwrap().len(), &listed["letters"][0]["event"]["id"]),
        (10_000, &json!("3"))
    );
}
