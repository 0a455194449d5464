"""Groups that are more than a head and its epilogue, each lowered to one problem."""
