# Bash completion for keepquant. The commands and flags are read from the program's own help.
_keepquant() {
    local word=$2 previous=$3 program=${1/#\~\//$HOME/} help choices
    if ((COMP_CWORD == 1)); then
        choices="$("$program" --help 2>/dev/null | sed -nE 's/^  ([a-z]+) .*/\1/p') --help --version"
    else
        # A line for each flag: its spellings, and then the name of its value, if it takes one.
        help=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null | sed -nE 's/^ ( -[^ ,]+),?( -[^ ]+)?( [^ ]*).*/\1\2\3/p')
        choices=$(grep -F -- " $previous " <<<"$help")
        if [[ ${choices##* } && ($previous == --device || $previous == -dev) ]]; then
            choices="auto cpu cuda rocm tt"
        elif [[ $previous == -* && ${choices##* } ]]; then
            # A value such as md|json lists its choices. For any other, bash offers files.
            [[ $choices == *'|'* ]] && choices=$(tr '|' ' ' <<<"${choices##* }") || choices=
        elif [[ $word == -* || $help ]]; then
            choices="$(grep -oE ' -[^ ]+' <<<"$help" | grep -v -- --help) --help"
        fi
    fi
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -o default -F _keepquant keepquant
