//! A `literals_file` that is a table.

use guard_engine::{Policy, PolicyError};
use guard_tests::memory::mask;

fn load(keys: &str, file: &str) -> Result<Policy, PolicyError> {
    let source = format!("defaults = false\n[[rule]]\nliterals_file = 'customers.csv'\n{keys}");
    Policy::parse(&source, |_| Ok(file.into()))
}

#[test]
fn a_column_is_read_however_the_table_was_saved() {
    for file in [
        "id,Full name,city\n1,Jane Doe,Oslo\n2,\"Roe, Rick\",Bern\n",
        "\u{feff}FULL  NAME ;id;city\r\nJane Doe;1;Oslo\r\n;;\r\n\r\nRoe, Rick;2;Bern",
        "Customers, 2026\n\nid\tcity\tfull name\n1\tOslo\t Jane Doe \n2\tBern\tRoe, Rick\n",
        "Full name,,\nid,full name,city\n1,Jane Doe\n3\n2,\"Roe, Rick\",Bern,,\n",
        "sep=;\nid;\"Full name\";city\r1;\"Jane\nDoe\";Oslo\rid;Full name;city\r2;Roe, Rick;Bern",
        "id|Full name|city\n1|Jane Doe|Oslo\n2|Roe, Rick|Bern\n",
        "Sorted by:,Full name,\nid,city,Full name\n1,Oslo, \"Jane Doe\"\n2,Bern,\"Roe, Rick\"\n",
        "Full name\nJane Doe\nRoe, Rick\n",
    ] {
        let policy = load("column = 'Full name'", file).unwrap();
        assert_eq!(
            mask(&policy, "Full name: Jane Doe of Oslo, 1, and Roe, Rick."),
            "Full name: [REDACTED] of Oslo, 1, and [REDACTED].",
            "{file:?}"
        );
        assert_eq!(policy.warnings().len(), 0);
    }
}

#[test]
fn a_table_that_cannot_be_read_for_sure_is_refused_with_the_cause() {
    for (file, cause) in [
        ("id,Names\n1,Jane Doe\n", r#"rows; did you mean "Names"?"#),
        ("1,Jane Doe\n2,Rick Roe\n", r#"has no column "name" in its first 20 rows"#),
        ("name,Name\nJane,Doe\n", r#"has two columns called "name""#),
        ("id,name\n1,Jane\n2,Roe, Rick\n", "more cells in line 3"),
        ("id,name\n1,\"Jane\n2,Rick\n", "a quote in line 2 that is never closed"),
        ("id,name\n1,\n", "has no literals"),
    ] {
        let error = load("column = 'name'", file).err().expect(file).to_string();
        assert!(error.contains("customers.csv") && error.contains(cause), "{error}");
        assert!(!error.contains("Jane"), "{error}");
    }
}

#[test]
fn without_a_column_only_a_table_gets_a_warning() {
    for (file, is_table) in [
        ("id,name,city\n1,Jane Doe,Oslo\n2,Rick Roe,Bern\n", true),
        ("Customers\n\nid;name\n1;Jane Doe\n2;Rick Roe\n", true),
        ("id\tname\n1\tJane Doe\n", true),
        ("Jane Doe\nRick Roe\n", false),
        ("Doe, Jane\nRoe, Rick\n", false),
        ("Acme, Inc.\nGlobex\nInitech\n1,000 Oaks\n", false),
    ] {
        let policy = load("", file).unwrap();
        let names_the_key = policy.warnings().iter().any(|warning| warning.contains("`column`"));
        assert_eq!(names_the_key, is_table, "{file:?}");
        assert_eq!(mask(&policy, file.lines().last().unwrap()), "[REDACTED]");
    }
}

#[test]
fn a_name_that_was_saved_with_loose_accents_is_found_as_models_write_it() {
    let policy = load("column = 'name'", "id,name\n1,Zoe\u{308} Roe\n").unwrap();
    assert_eq!(mask(&policy, "Zoë Roe, Zoe Roe"), "[REDACTED], Zoe Roe");
}
