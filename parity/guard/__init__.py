"""Keeps a candidate's code from changing the reference, with which it shares a process.

An operator library, a patched helper or a global hook changes both sides alike, and they then
agree. So the reference is observed before the candidate's code is loaded, and again after its last
call. If the two differ, the case is run again with each side in a new process.
"""
