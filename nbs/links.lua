-- The notebooks name a section as JupyterLab does. Pandoc's name is in lower case, without punctuation.
function Link(link)
  if not link.target:match("^https?:") then
    link.target = link.target:gsub("#(.+)", function(section)
      return "#" .. section:lower():gsub("[^%w_.-]", "")
    end)
  end
  return link
end
