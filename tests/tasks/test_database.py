import json

import numpy as np
import pytest

from mmpo_jax.agents.syntax import Plain
from mmpo_jax.data.databases import Query, Table, read_queries
from mmpo_jax.errors import UserError
from mmpo_jax.tasks import Action, Tool
from mmpo_jax.tasks.database import Database
from mmpo_jax.tasks.database.sandbox import Failed, Sandbox
from mmpo_jax.tasks.database.task import DONE, SQL, Workbench
from tests import tiny

TABLE = Table("books", [("id", "INT"), ("title", "VARCHAR(20)")], [[1, "Emma"], [2, "Kim"], [3, "Kim"]])
ENDLESS = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) "


def grade(environment, *statements):
    for statement in statements:
        environment.step(Action("sql", {"statement": statement}))
    return environment.reward()


@pytest.mark.parametrize(
    ("reference", "statement", "right"),
    [
        ("SELECT id FROM books", "select id from books order by id desc;", 1),
        ("SELECT id FROM books ORDER BY id", "SELECT id FROM books ORDER BY id DESC", 0),
        ("SELECT id FROM (SELECT id FROM books ORDER BY id)", "SELECT id FROM books ORDER BY id DESC", 1),
        ("SELECT title FROM books", "SELECT DISTINCT title FROM books", 0),
        ("SELECT id FROM books WHERE id > 9", "not SQL", 0),
        ("SELECT id FROM books", "DELETE FROM books RETURNING id", 0),
        ("DELETE FROM books WHERE id > 1", "DELETE FROM books WHERE title = 'kim'", 1),
        ("DELETE FROM books WHERE id > 1", "DELETE FROM books", 0),
        ("DELETE FROM books", "DROP TABLE books", 0),
    ],
)
def test_grading(reference, statement, right):
    assert grade(Workbench(Query("0", "", reference, TABLE), 3), statement) == right


@pytest.mark.parametrize(
    "statement",
    [
        "ATTACH '{path}' AS other",
        "VACUUM INTO '{path}'",
        "PRAGMA temp_store = FILE",
        "SELECT * FROM pragma_database_list",
        "SELECT load_extension('{path}')",
        "SELECT 1; SELECT 2",
        "SELECT zeroblob(1000000000)",
        ENDLESS + "SELECT x FROM n",
        ENDLESS + "SELECT count(*) FROM n",
        ENDLESS + "INSERT INTO books SELECT x, zeroblob(10000) FROM n",
    ],
)
def test_the_sandbox_refuses_files_pragmas_and_endless_work(statement, tmp_path):
    sandbox = Sandbox(TABLE)
    with pytest.raises(Failed):
        sandbox.run(statement.format(path=tmp_path / "file"))
    assert not list(tmp_path.iterdir()) and len(sandbox.table()) == 3


@pytest.mark.parametrize(
    "reply",
    [
        "DELETE FROM books\nWHERE id > 1",
        "DELETE FROM books\r\nWHERE id > 1;\r\nThis spares Emma.",
        "\nDELETE FROM books\n\nWHERE id > 1; ",
        "DELETE FROM books\nWHERE id > 1\n\nThis spares Emma.",
        "DELETE FROM books WHERE title != 'a;b'\nAND id > 1;",
        "DELETE FROM books WHERE id > 1;\nDELETE FROM books;",
        "DELETE FROM books WHERE id > 1\nThis spares Emma.",
        "DELETE FROM books WHERE id > 1\nthat spares Emma",
        "DELETE FROM books WHERE id > 1; -- spares Emma\nThat is all.",
        "DELETE FROM books WHERE id > 1\ndone",
        "DELETE FROM books WHERE id > 1\n\nOr you could write:\nDELETE FROM books WHERE id >= 2;",
        "DELETE FROM books WHERE id > 1\nDELETE FROM books WHERE id > 1\nDELETE FR",
        "DELETE FROM books\nWHERE id > 1; This spares Emma.",
        "delete from\nbooks\nWhere\nid in (\nselect id\nfrom books where id > 1\n)",
        "DELETE FROM books WHERE id > 1; -- \x00 \ud800;",
        "DELETE FROM books WHERE id\nBETWEEN 2 AND 3",
        "DELETE FROM books\n-- only Kim\nWHERE id > 1;",
        "DELETE FROM books WHERE id > 0\n+ 1",
        "delete from books where title\nlike 'K%';",
        "WITH late AS (SELECT 2 UNION SELECT 3)\nDELETE FROM books WHERE id IN late\nNOTE: this spares Emma.",
        "DELETE FROM books WHERE id > 1\nDROP TABLE books;",
        "Like this;\n```sql\nDELETE FROM books\n\nWHERE id > 1\n```\nDone;",
    ],
)
def test_a_plain_statement_is_run_whole_and_without_what_follows_it(reply):
    bench = Workbench(Query("0", "", "DELETE FROM books WHERE id > 1", TABLE), 1)
    bench.step(Plain().read(reply, [SQL, DONE]).action)
    assert bench.reward() == 1


@pytest.mark.parametrize("reply", ["SELECT '\x00';", "SELECT '\ud800';", "DELETE FROM books\nWHERE id >"])
def test_a_plain_statement_that_sqlite_cannot_read_is_an_invalid_action(reply):
    bench = Workbench(Query("0", "", "SELECT 1", TABLE), 1)
    assert bench.step(Plain().read(reply, [SQL, DONE]).action).invalid


def test_other_plain_calls_end_with_their_line():
    assert Plain().read("Done.\nThe table is right;", [SQL, DONE]).action == Action("done", {})
    command = Tool("act", "Acts.", {"command": str})
    assert Plain().read("go to desk 1\ntake pen 1;", [command]).action == Action("act", {"command": "go to desk 1"})


def test_longest_sql_keeps_the_short_references():
    def references(longest):
        task = Database(tiny.smoke("romerl", task__options={"longest_sql": longest}), tiny.codec())
        rng = np.random.default_rng(0)
        return [task.problem("train", index, rng).answers[0] for index in range(task.size("train"))]

    every = references(0)
    assert references(37) == [sql for sql in every if len(sql) <= 37] != every
    for longest in (-1, 5):
        with pytest.raises(UserError, match="shortest reference has 35 characters"):
            references(longest)


def test_nested_fields_as_objects_json_or_python_literals(tmp_path):
    columns = [{"name": name, "type": kind} for name, kind in TABLE.columns]
    table, path = {"name": "books", "column_info_list": columns, "row_list": TABLE.rows}, tmp_path / "tasks.json"
    tasks = {
        str(n): {"instruction": "List.", "answer_info": spell({"sql": "SELECT 1"}), "table_info": spell(table)}
        for n, spell in enumerate([dict, json.dumps, repr])
    }
    path.write_text(json.dumps(tasks))
    assert read_queries(path) == [Query(str(n), "List.", "SELECT 1", TABLE) for n in range(3)]
    path.write_text(json.dumps(tasks | {"3": tasks["0"] | {"table_info": "print(1)"}}))
    with pytest.raises(UserError, match=r"task 3.*table_info"):
        read_queries(path)


def test_the_real_reference_statements_pass_and_wrong_ones_fail(real_data):
    config = tiny.smoke("romerl", task__train_data=real_data / "lifelongagentbench" / "db_bench_data.json")
    task = Database(config, tiny.codec())
    missions = [task.problem("train", index, np.random.default_rng(0)) for index in range(task.size("train"))]
    assert sum(grade(mission.environment(), *mission.answers) for mission in missions) >= 490
    assert "cannot be graded" in task.notes[0]
    for wrong in ("SELECT 'wrong'", "not SQL"):
        assert sum(grade(mission.environment(), wrong) for mission in missions) == 0
