"""The shop's database."""

import sqlite3
from contextlib import closing


def create(database, orders):
    query(database, "create table orders (id text primary key, status text, address text)")
    for order in orders:
        query(database, "insert into orders values (:id, :status, :address)", order)


def query(database, sql, values=()):
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(sql, values)]
