"""The ways to get agents onto hosts, and for them to find the hub.

    Form                      Who starts the thin parents        How an agent finds the hub
    in front: front.py        the user's launcher                a ticket that the parents inherit
    -n: front.py              our own mpiexec, or here.py        the same
    inside: inside.py         they are the launcher's tasks      a file, or an endpoint
    on each host: hosts/      each host's command, by here.py    a ticket from that command

The first thin parent on a host starts that host's agent, and the others join it.
docs/design.md shows the processes of each form.
"""
