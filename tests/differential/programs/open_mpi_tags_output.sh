# shell: OMPI_MCA_orte_tag_output=1 "$@"
# builds: system
# forms: front inside
# varies: ^\[\d+,|(?<=\n)\[\d+,
echo hello
