// The macros of windows.h whose names a program might use. Microsoft's standard library is proof
// against them and others are not, so all that qdelta and its libraries take from it comes first.
#pragma once

#if __has_include(<bits/stdc++.h>)
#include <bits/stdc++.h>

#define min(a, b) ((a) < (b) ? (a) : (b))
#define max(a, b) ((a) > (b) ? (a) : (b))
#endif

#define near
#define far
#define pascal
#define cdecl
#define small char
#define hyper long long
#define interface struct
#define IN
#define OUT
#define OPTIONAL
#define CONST const
#define VOID void
#define ERROR 0
#define DELETE 0x10000
#define ABSOLUTE 1
#define RELATIVE 2
#define INFINITE 0xffffffff
