mod model;

use std::{
    fs::{self, File},
    io::Write as _,
    os::unix::fs::{FileExt as _, MetadataExt as _, symlink},
    path::PathBuf,
    time::{Duration, UNIX_EPOCH},
};

use wvm_types::Span;

use super::*;

/// A root, and one follower of a file or a pattern in it.
struct Logs {
    folder: tempfile::TempDir,
    path: PathBuf,
    pattern: Option<FilePattern>,
    record_start: Option<Regex>,
    open_logs: OpenLogs,
    cursor: Option<String>,
    /// How far the follower's clock is ahead of the files'.
    later: Span,
    lost: Vec<Loss>,
}

impl Logs {
    fn of(path: &str) -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            path: path.into(),
            pattern: None,
            record_start: None,
            open_logs: OpenLogs::default(),
            cursor: None,
            later: Span::ZERO,
            lost: Vec::new(),
        }
    }

    fn matching(pattern: &str) -> Self {
        Self { pattern: Some(FilePattern::parse(pattern).unwrap()), ..Self::of("") }
    }

    fn at(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Returns once the file system's clock has moved on, since its times order the files of a log.
    fn tick(&self) {
        let clock = tempfile::tempfile().unwrap();
        let touch = || {
            clock.write_all_at(b"x", 0).unwrap();
            clock.metadata().unwrap().modified().unwrap()
        };
        let before = touch();
        while touch() == before {}
    }

    fn open(&self, name: &str) -> File {
        fs::create_dir_all(self.at(name).parent().unwrap()).unwrap();
        File::options().create(true).append(true).open(self.at(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        self.tick();
        self.open(name).write_all(text.as_bytes()).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.at(from), self.at(to)).unwrap();
    }

    fn remove(&self, name: &str) {
        self.tick();
        fs::remove_file(self.at(name)).unwrap();
    }

    fn copy_and_truncate(&self, from: &str, to: &str) {
        self.tick();
        fs::copy(self.at(from), self.at(to)).unwrap();
        self.open(from).set_len(0).unwrap();
    }

    fn restart(&mut self) {
        self.open_logs = OpenLogs::default();
    }

    fn call(&self) -> io::Result<Lines> {
        let request = Request {
            root: &Root::open(self.folder.path()).unwrap(),
            path: &self.path,
            pattern: self.pattern.as_ref(),
            record_start: self.record_start.as_ref(),
            most_lines: limits::LINES,
            now: Time::from_millis(UNIX_EPOCH.elapsed().unwrap().as_millis() as i64) + self.later,
            cursor_key: Digest::of(b"key"),
            open_logs: &self.open_logs,
        };
        request.answer(self.cursor.as_deref())
    }

    fn advance(&mut self) -> io::Result<Lines> {
        let answer = self.call()?;
        self.cursor = Some(answer.cursor.clone());
        self.lost.extend(answer.lost.clone());
        Ok(answer)
    }

    /// All the new lines, with a space between them.
    #[track_caller]
    fn next(&mut self) -> String {
        let mut lines = Vec::new();
        loop {
            let answer = self.advance().unwrap();
            lines.extend(answer.lines);
            if answer.lag_bytes == 0 {
                return lines.join(" ");
            }
        }
    }

    #[track_caller]
    fn expect(&mut self, lines: &str, losses: usize) {
        assert_eq!(self.next(), lines);
        assert_eq!(self.lost.len(), losses, "{:?}", self.lost);
        self.lost.clear();
    }
}

/// A follower that has read `log` to its end.
fn following() -> Logs {
    let mut logs = Logs::of("app.log");
    logs.write("app.log", "before\n");
    logs.expect("", 0);
    logs
}

#[test]
fn a_line_comes_when_it_is_whole_or_its_file_is_abandoned() {
    let mut logs = Logs::of("app.log");
    logs.write("app.log", "old\nha");
    logs.expect("", 0);
    logs.write("app.log", "lf\r\nnext\npart");
    logs.expect("half next", 0);
    logs.rename("app.log", "app.log.1");
    logs.write("app.log", "");
    logs.expect("", 0);
    logs.later = Span::minutes(1);
    logs.expect("part", 0);
}

#[test]
fn a_writer_may_go_on_in_the_renamed_file_long_after_the_new_one_is_read() {
    let mut logs = following();
    logs.rename("app.log", "app.log.1");
    logs.write("app.log", "E2\n");
    logs.write("app.log.secret", "never\n");
    logs.expect("E2", 0);
    logs.later = Span::minutes(60);
    logs.expect("", 0);
    logs.restart();
    logs.rename("app.log.1", "app.log.2");
    logs.write("app.log.2", "E3\n");
    logs.expect("E3", 0);
}

#[test]
fn a_renamed_file_is_finished_whatever_it_is_called() {
    for old in ["app-2030-01-01.log", "@4000000061cf99aa.s", "app.log.old", "was\tthe log"] {
        let mut logs = following();
        logs.restart();
        logs.write("app.log", "E2\n");
        logs.rename("app.log", old);
        logs.write("app.log", "E3\n");
        logs.expect("E2 E3", 0);
    }
}

#[test]
fn files_that_came_and_were_rotated_between_two_calls_are_read_in_order() {
    for [first, second] in [["app.log.2", "app.log.1"], ["app-1.log", "app-2.log"], ["app1.log", "app2.log"]] {
        let mut logs = following();
        for (old, text) in [(first, "one\n"), (second, "two\n")] {
            logs.write("app.log", text);
            logs.rename("app.log", old);
        }
        logs.write("app.log", "live\n");
        logs.expect("one two live", 0);
    }
}

#[test]
fn another_programs_log_with_a_like_name_is_left_alone() {
    let mut logs = following();
    logs.write("app-2.log", "another's\n");
    logs.rename("app.log", "app.log.1");
    logs.write("app.log", "ours\n");
    logs.expect("ours", 0);
}

#[test]
fn two_rotations_that_keep_one_old_file_are_a_reported_gap() {
    for (restarts, lines) in [(false, "ERR0 ERR1 ERR2"), (true, "ERR1 ERR2")] {
        let mut logs = following();
        for text in ["ERR0\n", "ERR1\n"] {
            logs.write("app.log", text);
            logs.rename("app.log", "app.log.1");
        }
        logs.write("app.log", "ERR2\n");
        if restarts {
            logs.restart();
        }
        logs.expect(lines, 1);
        logs.expect("", 0);
    }
}

#[test]
fn a_file_that_is_compressed_at_once_or_moved_to_another_folder_is_finished_and_then_closed() {
    for is_compressed in [true, false] {
        let mut logs = following();
        logs.write("app.log", "last\n");
        logs.write("old/app.log.2", "older\n");
        File::open(logs.at("old/app.log.2")).unwrap().set_modified(UNIX_EPOCH).unwrap();
        logs.rename("app.log", "old/app.log.1");
        logs.write("app.log", "new\n");
        if is_compressed {
            logs.remove("old/app.log.1");
        }
        logs.expect("last new", 0);
        logs.later = Span::minutes(1);
        logs.expect("", 0);
        logs.expect("", 0);
        let open = fs::read_dir("/proc/self/fd").unwrap().filter_map(|it| fs::read_link(it.ok()?.path()).ok());
        assert_eq!(Vec::from_iter(open.filter(|path| path.starts_with(logs.folder.path()))), [logs.at("app.log")]);
    }
}

#[test]
fn a_truncated_file_is_finished_in_its_copy_and_without_one_is_a_gap() {
    let mut logs = following();
    logs.write("app.log", "copied\n");
    logs.copy_and_truncate("app.log", "app.log-20300101");
    logs.write("app.log", "cut, and longer than before\n");
    logs.expect("copied cut, and longer than before", 0);

    logs.tick();
    fs::copy(logs.at("app.log"), logs.at("app.log-20300102")).unwrap();
    logs.expect("", 0);
    logs.open("app.log").set_len(0).unwrap();
    logs.expect("", 0);

    logs.write("app.log", "in an empty file\n");
    logs.copy_and_truncate("app.log", "app.log-20300103");
    logs.write("app.log", "again\n");
    logs.expect("in an empty file again", 0);

    logs.write("app.log", "erased\n");
    fs::write(logs.at("app.log"), "new\n").unwrap();
    logs.expect("new", 1);
}

#[test]
fn a_writer_that_does_not_append_leaves_a_hole_that_is_no_line() {
    let mut logs = following();
    logs.copy_and_truncate("app.log", "app.log.1");
    File::options().write(true).open(logs.at("app.log")).unwrap().write_all_at(b"after\n", (8 << 30) + 100).unwrap();
    logs.expect("after", 0);
}

#[test]
fn a_log_that_is_replaced_by_a_longer_copy_is_not_read_again() {
    let mut logs = following();
    logs.write("app.log", &format!("{}\n", "long ".repeat(20)));
    logs.next();
    fs::copy(logs.at("app.log"), logs.at(".draft")).unwrap();
    logs.write(".draft", "added\n");
    logs.rename(".draft", "app.log");
    logs.expect("added", 0);
}

#[test]
fn a_link_is_followed_within_its_root_as_it_is_pointed_elsewhere() {
    let mut logs = Logs::of("prod.log");
    let point = |logs: &Logs, target: &str| {
        symlink(logs.at(target), logs.at("new")).unwrap();
        logs.rename("new", "prod.log");
    };
    logs.write("days/01.log", "old\n");
    point(&logs, "days/01.log");
    logs.expect("", 0);
    for day in ["01", "02", "03"] {
        logs.write(&format!("days/{day}.log"), &format!("{day}\n"));
        point(&logs, &format!("days/{day}.log"));
    }
    logs.expect("01 02 03", 0);
    point(&logs, "../outside");
    assert_eq!(logs.call().err().unwrap().kind(), io::ErrorKind::PermissionDenied);
}

#[test]
fn a_log_that_is_missing_is_an_error_until_it_comes_and_is_then_read_from_its_start() {
    let mut logs = Logs::of("app.log");
    logs.expect("", 0);
    assert_eq!(logs.call().err().unwrap().kind(), io::ErrorKind::NotFound);
    logs.write("app.log", "first\n");
    logs.expect("first", 0);
}

#[test]
fn a_pattern_follows_each_file_once_and_a_bad_one_costs_only_itself() {
    let mut logs = Logs::matching("*/log_*");
    logs.write("a/log_2030-01-01.log", "old\n");
    logs.write("a/log_2030-01-01.log.1", "older\n");
    symlink("log_2030-01-02.log", logs.at("a/log_current")).unwrap();
    symlink("/etc/passwd", logs.at("a/log_escape")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, logs.at("a/log_fifo"), rustix::fs::Mode::RWXU).unwrap();
    logs.expect("", 0);
    logs.write("a/log_2030-01-01.log", "one\n");
    logs.write("a/log_2030-01-02.log", "two\n");
    logs.write("b/log_2030-01-01.log.gz", "compressed\n");
    let answer = logs.advance().unwrap();
    assert_eq!(answer.lines, ["one", "two"]);
    assert_eq!(answer.files, ["a/log_2030-01-01.log", "a/log_2030-01-02.log"]);
    assert_eq!(Vec::from_iter(answer.skipped.iter().map(|it| &it.file)), ["a/log_escape"]);

    logs.write("a/log_2030-01-02.log", "three\n");
    logs.copy_and_truncate("a/log_2030-01-02.log", "a/log_2030-01-02.log.1");
    logs.write("a/log_2030-01-01.log", "deleted\n");
    logs.remove("a/log_2030-01-01.log");
    logs.remove("a/log_2030-01-01.log.1");
    logs.expect("deleted three", 0);
}

#[test]
fn a_changed_pattern_keeps_its_places_and_does_not_read_the_past() {
    let mut logs = Logs::matching("a.log");
    logs.write("a.log", "old\n");
    logs.write("b.log", "old\n");
    logs.expect("", 0);
    logs.write("a.log", "new\n");
    logs.pattern = Some(FilePattern::parse("*.log").unwrap());
    logs.expect("new", 0);
}

#[test]
fn a_busy_file_starves_no_other_and_its_lag_is_told() {
    let mut logs = Logs::matching("*.log");
    logs.write("a.log", "");
    logs.write("b.log", "");
    logs.expect("", 0);
    logs.write("a.log", &"busy\n".repeat(5 * limits::LINES));
    logs.write("b.log", "rare\n");
    assert_eq!(logs.advance().unwrap().lag_bytes as usize, 4 * limits::LINES * 5 + 5);
    assert_eq!(logs.advance().unwrap().lines[0], "rare");
}

#[test]
fn a_record_is_its_lines_up_to_the_next_start_or_a_pause() {
    let mut logs = following();
    logs.record_start = Some(Regex::new(r"^\d").unwrap());
    logs.write("app.log", "1 error\n  at a\n  at b\n2 error\n  at c\n");
    File::open(logs.at("app.log"))
        .unwrap()
        .set_modified(UNIX_EPOCH + UNIX_EPOCH.elapsed().unwrap() + Duration::from_millis(900))
        .unwrap();
    assert_eq!(logs.advance().unwrap().lines, ["1 error\n  at a\n  at b"]);
    logs.write("app.log", "  at d\n");
    logs.later = Span::seconds(2);
    assert_eq!(logs.advance().unwrap().lines, ["2 error\n  at c\n  at d"]);

    logs.write("app.log", &format!("3 error\n{}4 error\n", "  at x\n".repeat(100_000)));
    let answer = logs.advance().unwrap();
    assert_eq!((&answer.lines[0][..7], &answer.lines[1..], answer.lost.len()), ("3 error", &["4 error".into()][..], 1));
}

#[test]
fn an_overlong_line_is_cut_and_counted_and_costs_no_other() {
    let mut logs = following();
    let fits = "x".repeat(limits::LINE_BYTES);
    logs.write("app.log", &format!("{fits}\n{}\n{}\nshort\n", "y".repeat(3 << 20), "\u{1}".repeat(20_000)));
    let answer = logs.advance().unwrap();
    assert_eq!((answer.lines.len(), answer.lost.len()), (4, 2));
    assert_eq!([&answer.lines[0], &answer.lines[3]], [&fits, "short"]);

    logs.write("app.log", &format!("{}\n", "\u{1}".repeat(500)).repeat(1000));
    assert!(wvm_types::to_json(&logs.advance().unwrap()).len() < limits::OUTPUT_BYTES);
}

#[test]
fn a_cursor_of_the_first_release_goes_on_where_it_was() {
    for is_rotated in [false, true] {
        let mut logs = Logs::of("app.log");
        logs.write("app.log", "read\nunread\n");
        let inode = fs::metadata(logs.at("app.log")).unwrap().ino();
        logs.cursor = Some(format!("{inode}:5:{}", Digest::of(b"read\n").short()));
        if is_rotated {
            logs.rename("app.log", "app.log.1");
        }
        logs.write("app.log", "new\n");
        logs.expect("unread new", 0);
    }
}

#[test]
fn a_made_up_cursor_leads_to_no_other_file() {
    let mut logs = following();
    logs.write("secret", "password\n");
    let secret = cursor::Sighting::new(Some("secret".into()), &fs::metadata(logs.at("secret")).unwrap());
    let Ok(Given::Current(mut forged)) = Cursor::open(logs.cursor.as_ref().unwrap(), Digest::of(b"key")) else {
        panic!()
    };
    forged.files.push(cursor::Position::new("app.log".as_ref(), &secret));
    for cursor in [forged.seal(Digest::of(b"guess")), format!("{}:0:{}", secret.id.0, Digest::of(b"").short())] {
        logs.cursor = Some(cursor);
        assert!(!logs.next().contains("password"));
    }
}
