"""Abandoned sessions that fill the store, and not the table, lock nobody out either."""


def test_a_program_with_a_new_id_at_each_start_can_always_subscribe(start, connect):
    port = start("sim", settings='store.size = "96k"').port
    for number in range(60):
        with connect(port, f"program-{number}", persistent=True) as program:
            assert program.subscribe(f"cmd/{number:0200}") == 1, number
            assert program.subscribe(f"set/{number:0200}") == 1, number
