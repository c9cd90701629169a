//! One CEL expression. The library has no budget and no type check, so both are done when loading.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    fmt,
    sync::{Arc, LazyLock},
};

use cel::{
    Context, Env, ExecutionError, IdedExpr,
    common::ast::{EntryExpr, Expr, LiteralValue, operators},
    parser::PrattParser,
};
use serde_json::Value;
use wvm_types::{
    Object, limits,
    text::{clip, hint},
};

use crate::{
    Scope, Vocabulary,
    quick::{Quick, literal},
    values,
};

/// Of all that the extensions add, an expression may call only what is in [`FUNCTIONS`].
static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    for extend in [cel::extensions::strings, cel::extensions::lists] {
        extend(&mut env).expect("no extension repeats a function");
    }
    Arc::new(env)
});

const TYPES: [&str; 10] = ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];
const FUNCTIONS: [&str; 28] = [
    "bool",
    "bytes",
    "contains",
    "double",
    "duration",
    "dyn",
    "endsWith",
    "getDate",
    "getDayOfMonth",
    "getDayOfWeek",
    "getDayOfYear",
    "getFullYear",
    "getHours",
    "getMilliseconds",
    "getMinutes",
    "getMonth",
    "getSeconds",
    "int",
    "matches",
    "size",
    "sort",
    "split",
    "startsWith",
    "string",
    "timestamp",
    "trim",
    "type",
    "uint",
];

#[derive(Clone, Debug)]
pub struct Expression {
    source: String,
    tree: IdedExpr,
    /// Whether the tree calls the functions of [`values`].
    is_corrected: bool,
    quick: Option<Quick>,
    /// The variables it reads, each with the fields that it selects: `steps.a.output`.
    paths: BTreeSet<Vec<String>>,
    /// Whether it has a loop that builds a list.
    lists: bool,
    strings: BTreeSet<String>,
}

#[derive(Default)]
struct Survey {
    paths: BTreeSet<Vec<String>>,
    lists: bool,
    strings: BTreeSet<String>,
}

impl Expression {
    pub fn parse(source: &str, known: &Vocabulary) -> Result<Self, String> {
        let source = source.trim();
        limits::check_size("the expression", source.len(), limits::EXPRESSION_BYTES)?;
        if source.starts_with("${") {
            return Err("this is an expression already: write it without `${ }`".into());
        }
        let mut tree = parse_tree(source)?;
        let mut found = Survey::default();
        survey(&tree, None, 0, &mut found)?;
        let Survey { paths, lists, strings } = found;
        paths.iter().try_for_each(|path| known.check(path))?;
        let is_corrected = values::correct(&mut tree);
        Ok(Self { source: source.to_owned(), quick: Quick::of(&tree), tree, is_corrected, paths, lists, strings })
    }

    /// Whether it reads this path, or something beneath it.
    pub fn reads(&self, prefix: &[&str]) -> bool {
        self.paths.iter().any(|path| path.len() >= prefix.len() && path.iter().zip(prefix).all(|(a, b)| a == b))
    }

    /// Whether the same values always give the same result. `map` and `filter` take a table's keys in any order.
    pub fn is_repeatable(&self) -> bool {
        !self.lists
    }

    /// The keys of a variable that it names: as a field, or as a string that may serve as an index.
    pub fn keys<'a>(&'a self, variable: &'a str) -> impl Iterator<Item = &'a String> {
        let is_indexed = self.paths.iter().any(|path| *path == [variable]);
        let fields = self.paths.iter().filter(move |path| path[0] == variable).filter_map(|path| path.get(1));
        fields.chain(self.strings.iter().filter(move |_| is_indexed))
    }

    /// As much of the variables in `scope` as it reads.
    pub fn extract(&self, scope: &Scope<'_>) -> Object {
        let extract = |(root, fields): (&str, Option<Vec<&str>>)| {
            let value = match (scope.value(root)?, fields) {
                (Value::Object(all), Some(fields)) => {
                    fields.iter().filter_map(|field| Some((*field, all.get(*field)?.clone()))).collect()
                }
                (value, _) => value.clone(),
            };
            Some((root.to_owned(), value))
        };
        self.variables().filter_map(extract).collect()
    }

    /// Each variable that it reads, with its fields unless it reads the whole.
    fn variables(&self) -> impl Iterator<Item = (&str, Option<Vec<&str>>)> {
        let roots: BTreeSet<&str> = self.paths.iter().map(|path| path[0].as_str()).collect();
        roots.into_iter().map(|root| {
            let selected = self.paths.iter().filter(|path| path[0] == root);
            (root, selected.map(|path| path.get(1).map(String::as_str)).collect())
        })
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &[String]> {
        self.paths.iter().map(Vec::as_slice)
    }

    /// The text that this path must equal for the condition to hold, if it says so outright.
    pub fn demands(&self, path: &[&str]) -> Option<&str> {
        fn search<'a>(node: &'a IdedExpr, path: &[&str]) -> Option<&'a str> {
            let Expr::Call(call) = &node.expr else { return None };
            let equal =
                |a: &IdedExpr, b: &'a IdedExpr| literal(b).filter(|_| path_of(a).is_some_and(|its| its == path));
            match (call.func_name.as_str(), &call.args[..]) {
                (operators::LOGICAL_AND, [a, b]) => search(a, path).or_else(|| search(b, path)),
                (operators::EQUALS, [a, b]) => equal(a, b).or_else(|| equal(b, a)),
                _ => None,
            }
        }
        search(&self.tree, path)
    }

    pub fn evaluate(&self, scope: &Scope<'_>) -> Result<Value, String> {
        self.value(scope).map(Cow::into_owned)
    }

    /// The same, without a copy if it only selects.
    pub fn value<'a>(&'a self, scope: &Scope<'a>) -> Result<Cow<'a, Value>, String> {
        self.quick
            .as_ref()
            .and_then(|quick| quick.evaluate(scope))
            .map_or_else(|| self.interpret(scope).map(Cow::Owned), Ok)
    }

    fn interpret(&self, scope: &Scope<'_>) -> Result<Value, String> {
        let mut context = Context::with_env(ENV.clone());
        for (root, fields) in self.variables() {
            if let Some(value) = scope.get(root, fields.as_deref()) {
                context.add_variable_from_value(root, value);
            }
        }
        let explain = |why: &dyn fmt::Display| format!("`{self}` cannot be evaluated: {}", clip(&why.to_string(), 300));
        if self.is_corrected {
            values::add_functions(&mut context).map_err(|error| explain(&error))?;
        }
        let value = context.resolve(&self.tree).map_err(|error| match error {
            ExecutionError::UnsupportedBinaryOperator(..) => {
                explain(&format!("{error}. Convert one side with `double()`, `int()` or `string()`"))
            }
            _ => explain(&error),
        })?;
        values::to_json(&value).map_err(|error| explain(&error))
    }

    /// Evaluates a condition. Anything but `true` or `false` is an error, never a truth.
    pub fn holds(&self, scope: &Scope<'_>) -> Result<bool, String> {
        let value = self.value(scope)?;
        value.as_bool().ok_or_else(|| format!("`{self}` gave {}, not true or false", clip(&value.to_string(), 80)))
    }
}

impl fmt::Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source)
    }
}

pub(crate) fn parse_tree(source: &str) -> Result<IdedExpr, String> {
    let parser = PrattParser::new()
        .max_recursion_depth(limits::EXPRESSION_DEPTH)
        .max_expression_node_count(limits::EXPRESSION_NODES);
    parser.parse(source).map_err(|errors| {
        let first = errors.errors.first().map_or("", |error| &error.msg);
        format!("`{}` is not a CEL expression: {}", clip(source, 120), clip(first, 160))
    })
}

/// Collects the paths that `node` reads. `item` is the variable of the loop that it stands in.
fn survey(node: &IdedExpr, item: Option<&str>, depth: u16, found: &mut Survey) -> Result<(), String> {
    if depth > limits::EXPRESSION_DEPTH {
        return Err(format!("the expression is nested deeper than the limit of {}", limits::EXPRESSION_DEPTH));
    }
    if let Some(path) = path_of(node) {
        let local =
            |root: &String| root.starts_with('@') || Some(root.as_str()) == item || TYPES.contains(&root.as_str());
        if !path.first().is_some_and(local) {
            found.paths.insert(path);
        }
        return Ok(());
    }
    found.lists |= matches!(&node.expr, Expr::Comprehension(each) if matches!(each.accu_init.expr, Expr::List(_)));
    let mut inner = |node: &IdedExpr, item: Option<&str>| survey(node, item, depth + 1, found);
    match &node.expr {
        Expr::Call(call) => {
            let name = call.func_name.as_str();
            if name.starts_with(char::is_alphabetic) && !FUNCTIONS.contains(&name) {
                return Err(format!("there is no function `{name}`: {}", hint(name, FUNCTIONS)));
            }
            if let Some(pattern) = call.args.last().filter(|_| name == "matches").and_then(crate::quick::literal) {
                regex::Regex::new(pattern).map_err(|why| why.to_string())?;
            }
            call.target.as_deref().into_iter().chain(&call.args).try_for_each(|node| inner(node, item))
        }
        Expr::Comprehension(_) if item.is_some() => {
            Err("one `all`, `exists`, `map` or `filter` may not stand inside another: use a junction for that".into())
        }
        Expr::Comprehension(each) => {
            inner(&each.iter_range, None)?;
            inner(&each.loop_step, Some(&each.iter_var))
        }
        Expr::Select(select) => inner(&select.operand, item),
        Expr::List(list) => list.elements.iter().try_for_each(|node| inner(node, item)),
        Expr::Map(map) => map.entries.iter().try_for_each(|entry| match &entry.expr {
            EntryExpr::MapEntry(entry) => inner(&entry.key, item).and_then(|()| inner(&entry.value, item)),
            EntryExpr::StructField(field) => inner(&field.value, item),
        }),
        Expr::Struct(message) => Err(format!("there is no message type `{}`", message.type_name)),
        Expr::Literal(LiteralValue::String(text)) => {
            found.strings.insert(text.inner().to_owned());
            Ok(())
        }
        Expr::Ident(_) | Expr::Literal(_) | Expr::Unspecified => Ok(()),
    }
}

fn path_of(mut node: &IdedExpr) -> Option<Vec<String>> {
    let mut path = Vec::new();
    while let Expr::Select(select) = &node.expr {
        path.push(select.field.clone());
        node = &select.operand;
    }
    let Expr::Ident(root) = &node.expr else { return None };
    path.push(root.clone());
    path.reverse();
    (path.len() <= usize::from(limits::EXPRESSION_DEPTH)).then_some(path)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use wvm_types::Time;

    use super::*;

    fn holds(source: &str) -> Result<bool, String> {
        let known = Vocabulary::default().with(&["state", "now"]).with_fields("params", ["count"]);
        let (params, state) = (json!({"count": 2}), json!({"load": 0.5, "hosts": ["a", "b"]}));
        let scope = Scope::at(Time::from_millis(0)).with("params", &params).with("state", &state);
        Expression::parse(source, &known)?.holds(&scope)
    }

    #[test]
    fn conditions_read_json_as_people_expect() {
        for source in [
            "params.count + 1 == 3",
            "state.load < 8 && params.count > 1.5",
            "state.hosts.exists(h, h.startsWith('b')) && size(state.hosts.filter(h, h != 'a').map(h, h)) == 1",
            "has(state.load) && !has(state.other) && 'load' in state",
            "now < timestamp('2000-01-01T00:00:00Z') && now.getHours() == 0",
            "type(state.load) == double",
        ] {
            assert_eq!(holds(source), Ok(true), "{source}");
        }
    }

    #[test]
    fn the_quick_way_agrees_with_the_library() {
        let values = json!([0, -1, 7, 7.0, 0.5, 9007199254740993_i64, u64::MAX, "", "7", "+7", " 7", "7.5", "1e3", "inf", "é", "z", true, false, null, [1], {"a": 1}]);
        let binary =
            ["==", "!=", "<", "<=", ">", ">=", "&&", "||"].map(|operator| format!("state.x {operator} state.y"));
        let texts = ["startsWith", "endsWith", "contains"].map(|function| format!("state.x.{function}(state.y)"));
        let others = [
            "state.x",
            "!state.x",
            "int(state.x)",
            "double(state.x)",
            "has(state.x.a)",
            "state.x.a",
            "state.x.matches('^.$')",
            "state.x < 7.0",
        ];
        for source in binary.iter().chain(&texts).map(String::as_str).chain(others) {
            let (expression, mut answered) =
                (Expression::parse(source, &Vocabulary::default().with(&["state"])).unwrap(), 0);
            for (x, y) in
                values.as_array().unwrap().iter().flat_map(|x| values.as_array().unwrap().iter().map(move |y| (x, y)))
            {
                let state = json!({"x": x, "y": y});
                let scope = Scope::at(Time::default()).with("state", &state);
                if let Some(quick) = expression.quick.as_ref().unwrap().evaluate(&scope) {
                    assert_eq!(Ok(quick.into_owned()), expression.interpret(&scope), "{source} with {state}");
                    answered += 1;
                }
            }
            assert!(answered > 0, "{source}");
        }
    }

    #[test]
    fn a_list_made_from_a_table_may_come_out_in_any_order() {
        let is_repeatable =
            |source: &str| Expression::parse(source, &Vocabulary::default().with(&["state"])).unwrap().is_repeatable();
        assert!(is_repeatable("state.all(key, key != '') && state.exists(key, true)"));
        assert!(!is_repeatable("state.map(key, key)[0]") && !is_repeatable("size(state.filter(key, true))"));
    }

    fn value(source: &str) -> Result<Value, String> {
        Expression::parse(source, &Vocabulary::default())?.evaluate(&Scope::at(Time::default()))
    }

    #[test]
    fn a_duration_is_what_was_meant_or_an_error() {
        for (text, seconds) in [("1h 30m", 5400), ("1h30m", 5400), ("30m1h", 5400), ("2d", 172_800), ("-1.5m", -90)] {
            assert_eq!(value(&format!("[1].map(n, duration('{text}').getSeconds())[0]")), Ok(json!(seconds)), "{text}");
        }
        for text in ["1h30", "2h1d", "1month", "infs", ""] {
            assert!(value(&format!("duration('' + '{text}')")).unwrap_err().contains("is not a duration"), "{text}");
        }
    }

    #[test]
    fn a_timestamp_is_read_in_utc_unless_a_zone_is_given() {
        let time = "timestamp('2030-01-01T00:30:00+02:00')";
        let read = format!("[{time}.getHours(), {time}.getFullYear(), {time}.getHours('Europe/Berlin')]");
        assert_eq!(value(&read), Ok(json!([22, 2029, 23])));
    }

    #[test]
    fn a_result_is_never_a_silent_null_and_a_duration_reads_back() {
        for source in ["15.75 / 0.0", "[0.0 / 0.0]", "{'a': -1.0 / 0.0}"] {
            assert!(value(source).unwrap_err().contains("divided by zero"), "{source}");
        }
        assert_eq!(value("[duration('90s'), duration('0s'), duration('-1500ms')]"), Ok(json!(["90s", "0s", "-1.5s"])));
        assert_eq!("90s".parse(), Ok(wvm_types::Span::seconds(90)));
    }

    #[test]
    fn what_cannot_be_evaluated_is_never_true() {
        assert!(holds("state.missing").unwrap_err().contains("missing"));
        assert!(holds("params.count").unwrap_err().contains("not true or false"));
        assert!(holds("1 / 0 == 1").is_err());
    }

    #[test]
    fn mistakes_are_found_when_loading() {
        assert!(holds("param.count > 1").unwrap_err().contains("did you mean `params`?"));
        assert!(holds("params.cuont > 1").unwrap_err().contains("did you mean `count`?"));
        assert!(holds("state.hosts[0].startswith('a')").unwrap_err().contains("did you mean `startsWith`?"));
        assert!(holds("state.hosts.all(a, state.hosts.all(b, a == b))").unwrap_err().contains("inside another"));
        assert!(holds("params.count >").unwrap_err().contains("not a CEL expression"));
    }

    #[test]
    fn depth_is_refused_before_it_can_exhaust_the_stack() {
        let nested = format!("{}true{}", "!(".repeat(600), ")".repeat(600));
        for source in [nested, "1+".repeat(1000) + "1", format!("state{}", ".a".repeat(1000)), "[".repeat(2000)] {
            assert!(holds(&source).is_err());
        }
    }
}
