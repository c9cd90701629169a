//! The types that XML Schema comes with, each made from an earlier one as a schema's own are.

use std::sync::{Arc, LazyLock};

use super::{simple::Simple, value::Primitive};

const YEAR: &str = "-?([1-9][0-9]{3,}|0[0-9]{3})";
const MONTH: &str = "(0[1-9]|1[0-2])";
const DAY: &str = "(0[1-9]|[12][0-9]|3[01])";
const TIME: &str = r"(([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?|24:00:00(\.0+)?)";
const OFFSET: &str = r"(Z|[+\-]((0[0-9]|1[0-3]):[0-5][0-9]|14:00))?";
const PLAIN_NAME: &str = r"[\i-[:]][\c-[:]]*";

/// Each with its name and that of its base.
type Builtin = (&'static str, &'static str, Arc<Simple>);

static ALL: LazyLock<Vec<Builtin>> = LazyLock::new(|| {
    let mut table =
        Table(vec![("anySimpleType", "anyType", Simple::atomic(Primitive::Text).called("anySimpleType").into())]);
    table.texts();
    table.numbers();
    table.times();
    table.0
});

pub(super) fn all() -> &'static [Builtin] {
    &ALL
}

pub(super) fn any() -> Arc<Simple> {
    ALL[0].2.clone()
}

struct Table(Vec<Builtin>);

impl Table {
    fn get(&self, name: &str) -> Arc<Simple> {
        self.0.iter().find(|(known, ..)| *known == name).expect("it is above").2.clone()
    }

    fn add(&mut self, (name, base): (&'static str, &'static str), from: &Simple, facets: &[(&str, &str)]) {
        self.0.push((name, base, from.restrict(facets).expect("these are facets").called(name).into()));
    }

    fn derive(&mut self, name: &'static str, base: &'static str, facets: &[(&str, &str)]) {
        self.add((name, base), &self.get(base), facets);
    }

    fn primitive(&mut self, name: &'static str, primitive: Primitive, pattern: Option<&str>) {
        let facets = Vec::from_iter(pattern.map(|it| ("pattern", it)).into_iter().chain([("whiteSpace", "collapse")]));
        self.add((name, "anySimpleType"), &Simple::atomic(primitive), &facets);
    }

    fn texts(&mut self) {
        self.derive("string", "anySimpleType", &[]);
        self.derive("normalizedString", "string", &[("whiteSpace", "replace")]);
        self.derive("token", "normalizedString", &[("whiteSpace", "collapse")]);
        self.derive("language", "token", &[("pattern", "[a-zA-Z]{1,8}(-[a-zA-Z0-9]{1,8})*")]);
        self.derive("NMTOKEN", "token", &[("pattern", r"\c+")]);
        self.derive("Name", "token", &[("pattern", r"\i\c*")]);
        self.derive("NCName", "Name", &[("pattern", "[^:]*")]);
        self.derive("ID", "NCName", &[]);
        self.derive("IDREF", "NCName", &[]);
        for (name, item) in [("NMTOKENS", "NMTOKEN"), ("IDREFS", "IDREF")] {
            self.add((name, "anySimpleType"), &Simple::list(self.get(item)), &[("minLength", "1")]);
        }
        self.primitive("QName", Primitive::Text, Some(&format!("({PLAIN_NAME}:)?{PLAIN_NAME}")));
        self.primitive("anyURI", Primitive::Text, Some("([^%]|%[0-9a-fA-F]{2})*"));
        self.primitive("boolean", Primitive::Boolean, None);
        self.primitive("hexBinary", Primitive::Hex, None);
        self.primitive("base64Binary", Primitive::Base64, None);
    }

    fn numbers(&mut self) {
        self.primitive("float", Primitive::Float, None);
        self.primitive("double", Primitive::Float, None);
        self.primitive("decimal", Primitive::Decimal, None);
        self.add(("integer", "decimal"), &Simple::atomic(Primitive::Integer), &[("whiteSpace", "collapse")]);
        let ranges: [(_, _, Option<i128>, Option<i128>); 12] = [
            ("nonPositiveInteger", "integer", None, Some(0)),
            ("negativeInteger", "nonPositiveInteger", None, Some(-1)),
            ("nonNegativeInteger", "integer", Some(0), None),
            ("positiveInteger", "nonNegativeInteger", Some(1), None),
            ("long", "integer", Some(i64::MIN.into()), Some(i64::MAX.into())),
            ("int", "long", Some(i32::MIN.into()), Some(i32::MAX.into())),
            ("short", "int", Some(i16::MIN.into()), Some(i16::MAX.into())),
            ("byte", "short", Some(i8::MIN.into()), Some(i8::MAX.into())),
            ("unsignedLong", "nonNegativeInteger", Some(0), Some(u64::MAX.into())),
            ("unsignedInt", "unsignedLong", Some(0), Some(u32::MAX.into())),
            ("unsignedShort", "unsignedInt", Some(0), Some(u16::MAX.into())),
            ("unsignedByte", "unsignedShort", Some(0), Some(u8::MAX.into())),
        ];
        for (name, base, least, most) in ranges {
            let bounds =
                [("minInclusive", least), ("maxInclusive", most)].map(|(tag, it)| (tag, it.map(|it| it.to_string())));
            let facets = Vec::from_iter(bounds.iter().filter_map(|(tag, it)| Some((*tag, it.as_deref()?))));
            self.add((name, base), &self.get("integer"), &facets);
        }
    }

    fn times(&mut self) {
        let month_day = format!("(02-(0[1-9]|[12][0-9])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|(0[13578]|1[02])-{DAY})");
        for (name, primitive, pattern) in [
            ("dateTime", Primitive::Moment, format!("{YEAR}-{MONTH}-{DAY}T{TIME}")),
            ("date", Primitive::Moment, format!("{YEAR}-{MONTH}-{DAY}")),
            ("time", Primitive::Text, TIME.into()),
            ("gYearMonth", Primitive::Text, format!("{YEAR}-{MONTH}")),
            ("gYear", Primitive::Text, YEAR.into()),
            ("gMonthDay", Primitive::Text, format!("--{month_day}")),
            ("gMonth", Primitive::Text, format!("--{MONTH}")),
            ("gDay", Primitive::Text, format!("---{DAY}")),
        ] {
            self.primitive(name, primitive, Some(&(pattern + OFFSET)));
        }
        // At least one of the three, in order.
        let some = |a: &str, b: &str, c: &str| format!("({a}({b})?({c})?|{b}({c})?|{c})");
        let (date, time) = (some("[0-9]+Y", "[0-9]+M", "[0-9]+D"), some("[0-9]+H", "[0-9]+M", r"[0-9]+(\.[0-9]+)?S"));
        self.primitive("duration", Primitive::Text, Some(&format!("-?P({date}(T{time})?|T{time})")));
    }
}
