"""A small database in Grype's schema 6, of advisories that are made up."""

import json
import sqlite3
from contextlib import closing
from typing import NamedTuple

_TABLES = """
create table db_metadata (build_timestamp datetime not null, model integer not null,
    revision integer not null, addition integer not null);
create table blobs (id integer primary key, value text not null);
create table providers (id text primary key, version text, processor text, date_captured datetime,
    input_digest text);
create table vulnerability_handles (id integer primary key, name text not null, status text not null,
    published_date datetime, modified_date datetime, withdrawn_date datetime, provider_id text not null,
    blob_id integer);
create table vulnerability_aliases (name text, alias text not null, primary key (name, alias));
create table packages (id integer primary key, ecosystem text, name text);
create table affected_package_handles (id integer primary key, vulnerability_id integer not null,
    operating_system_id integer, package_id integer, blob_id integer);
create table cpes (id integer primary key, part text not null, vendor text, product text not null,
    edition text, language text, software_edition text, target_hardware text, target_software text,
    other text);
create table affected_cpe_handles (id integer primary key, vulnerability_id integer not null, cpe_id integer,
    blob_id integer);
"""


class Advisory(NamedTuple):
    id: str
    severity: str
    subject: str  # "vendor:product" as in the NVD, or "ecosystem/name" as in GitHub's advisories
    fixed: str
    aliases: tuple = ()


def write(path, advisories, built="2026-12-30 00:00:00+00:00"):
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(_TABLES)

        def add(table, **row):
            marks = ", ".join("?" * len(row))
            return database.execute(
                f"insert into {table} ({', '.join(row)}) values ({marks})", [*row.values()]
            ).lastrowid

        def blob(**value):
            return add("blobs", value=json.dumps(value))

        add("db_metadata", build_timestamp=built, model=6, revision=1, addition=4)
        for provider in ("nvd", "github"):
            add("providers", id=provider, version="1", date_captured=built)
        subjects = {}
        for each in advisories:
            by_cpe = ":" in each.subject
            severities = [{"scheme": "CHML", "value": each.severity, "rank": 1}]
            handle = add(
                "vulnerability_handles",
                name=each.id,
                status="active",
                provider_id="nvd" if by_cpe else "github",
                blob_id=blob(id=each.id, description="Made up.", aliases=each.aliases, severities=severities),
            )
            for alias in each.aliases:
                add("vulnerability_aliases", name=each.id, alias=alias)
            fix = {"version": each.fixed, "state": "fixed"}
            ranges = [{"version": {"constraint": f"< {each.fixed}"}, "fix": fix}]
            affected = {"vulnerability_id": handle, "blob_id": blob(cves=each.aliases, ranges=ranges)}
            first, second = each.subject.split(":" if by_cpe else "/", 1)
            if each.subject not in subjects:
                subjects[each.subject] = (
                    add("cpes", part="a", vendor=first, product=second)
                    if by_cpe
                    else add("packages", ecosystem=first, name=second)
                )
            if by_cpe:
                add("affected_cpe_handles", cpe_id=subjects[each.subject], **affected)
            else:
                add("affected_package_handles", package_id=subjects[each.subject], **affected)
    return path
